"""EuroBERT: Llama's layer without the causal mask, and a decoder of its own."""

from dataclasses import replace
from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.family import Head, keys_with
from bert_engine.models.families.gated import Llama
from bert_engine.models.families.values import Values, one_of

_POOLINGS = {"bos": "first", "mean": "mean", "late": "late"}


class EuroBert(Llama):
    model_type, title = "eurobert", "EuroBERT"
    names = replace(Llama.names, classes="EuroBert")
    keys = keys_with(
        without=("type_vocab_size", "hidden_dropout_ratio"),
        vocab_size=128256,
        activation="silu",
        max_position_embeddings=8192,
        pad_token_id=128001,
        tied=False,
        attn_dropout_ratio=("attention_dropout", 0.0),
        layer_norm_eps=("rms_norm_eps", 1e-5),
        attention_bias=("attention_bias", False),
        mlp_bias=("mlp_bias", False),
    )
    extras = {"classifier_pooling": "late"}

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        one_of("classifier_pooling", values.get("classifier_pooling", "late"), _POOLINGS)
        return super().read(values, fields)

    def masked_lm(self, config: EncoderConfig) -> Head:
        return Head("lm_head", word_bias="lm_head.bias" if config.layer.mlp_bias else None)

    def classify(self, config: EncoderConfig) -> Head:
        return Head("classifier", "dense", "gelu", pooling=_POOLINGS[self.extra(config, "classifier_pooling")])
