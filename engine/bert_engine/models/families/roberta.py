"""RoBERTa, and XLM-R and CamemBERT, which differ from it in name alone."""

from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.bert import Bert
from bert_engine.models.families.family import Family, Head, keys_with
from bert_engine.models.families.names import Names
from bert_engine.models.families.values import Values


class Roberta(Family):
    model_type, title = "roberta", "RoBERTa"
    names = Names("Roberta", "roberta")
    layout = Bert.layout
    keys = keys_with(pad_token_id=1, vocab_size=50265)

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        return {"first_position": fields["pad_token_id"] + 1}

    def masked_lm(self, config: EncoderConfig) -> Head:
        return Head("lm_head.decoder", "lm_head.dense", "gelu", "lm_head.layer_norm", word_bias="lm_head.bias")

    def classify(self, config: EncoderConfig) -> Head:
        rate = self.classifier_dropout(config)
        return Head("classifier.out_proj", "classifier.dense", "tanh", dropout_before=rate, dropout=rate)


class XlmRoberta(Roberta):
    model_type, title = "xlm-roberta", "XLM-R"
    names = Names("XLMRoberta", "roberta")
    keys = keys_with(pad_token_id=1)


class Camembert(XlmRoberta):
    model_type, title = "camembert", "CamemBERT"
    names = Names("Camembert", "roberta")
