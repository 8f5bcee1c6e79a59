"""EuroBERT: Llama's layer without the causal mask, and a decoder of its own."""

from dataclasses import replace
from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.family import Dropouts, Head, keys_with
from bert_engine.models.families.gated import GatedRotary
from bert_engine.models.families.names import Names
from bert_engine.models.families.values import Values, one_of
from bert_engine.support.errors import UserError

_POOLINGS = {"bos": "first", "mean": "mean", "late": "late"}


class EuroBert(GatedRotary):
    model_type, title = "eurobert", "EuroBERT"
    swap, default_theta = replace(GatedRotary.swap, layer_class="DecoderLayer"), 10_000.0
    layout = replace(
        GatedRotary.layout,
        outer_norm="input_layernorm",
        pre_layer_norm=True,
        attention_output_dropout=None,
        output_dropout=None,
    )
    names = Names("EuroBert", "model", "layers", {"words": "embed_tokens.weight", "norm": "norm"}, beside=())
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
        own = {"norm": "rms", "fp32_residual": True, "type_vocab_size": 0, "hidden_dropout_ratio": 0.0}
        return {**super().read(values, fields), **own}

    def dropouts(self, config: EncoderConfig) -> Dropouts:
        if rate := config.layer.hidden_dropout_ratio:
            raise UserError(
                f"hidden_dropout_ratio must be 0, since EuroBERT has dropout in attention alone; got {rate}"
            )
        return super().dropouts(config)

    def masked_lm(self, config: EncoderConfig) -> Head:
        return Head("lm_head", word_bias="lm_head.bias" if config.layer.mlp_bias else None)

    def classify(self, config: EncoderConfig) -> Head:
        return Head("classifier", "dense", "gelu", pooling=_POOLINGS[self.extra(config, "classifier_pooling")])
