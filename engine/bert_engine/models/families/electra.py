"""ELECTRA, whose embeddings may be narrower than its layers."""

from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.bert import Bert
from bert_engine.models.families.family import Family, Head, keys_with
from bert_engine.models.families.names import BERT_MODULES, Names
from bert_engine.models.families.values import Values, whole_number


class Electra(Family):
    model_type, title = "electra", "ELECTRA"
    layout = Bert.layout
    names = Names("Electra", "electra", modules={**BERT_MODULES, "projection": "embeddings_project"}, beside=())
    keys = keys_with(hidden_size=256, heads=4, intermediate_size=1024)

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        width = whole_number("embedding_size", values.get("embedding_size", 128))
        return {"embedding_size": None if width == fields["hidden_size"] else width}

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        return {"embedding_size": config.embedding_width}

    def masked_lm(self, config: EncoderConfig) -> Head:
        dense, norm = "generator_predictions.dense", "generator_predictions.LayerNorm"
        return Head("generator_lm_head", dense, "gelu", norm, word_bias="generator_lm_head.bias")

    def classify(self, config: EncoderConfig) -> Head:
        rate = self.classifier_dropout(config)
        return Head("classifier.out_proj", "classifier.dense", "gelu", dropout_before=rate, dropout=rate)
