"""DeBERTa-v3 and mDeBERTa: BERT's layer with disentangled attention, and one relative table for all layers."""

from dataclasses import replace
from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.bert import Bert
from bert_engine.models.families.family import Family, Head, keys_with
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.names import BERT_MODULES, Names, Weights
from bert_engine.models.families.values import ACTIVATIONS, Values, one_of, rate
from bert_engine.support.errors import UserError

_POOLER_ACTIVATIONS = {**ACTIVATIONS, "tanh": "tanh"}


def _parts(value: Any) -> list[str]:
    """Returns the names in a list, or in a text that joins them with `|`."""
    return [part.strip() for part in value.lower().split("|")] if isinstance(value, str) else list(value or ())


def _relative_fields(values: Values) -> dict[str, Any]:
    """Reads a config.json, or the attributes of transformers' attention module, which have the same names."""
    if not values.get("relative_attention"):
        raise UserError("a DeBERTa without relative_attention is not supported")
    if not values.get("share_att_key"):
        raise UserError("a DeBERTa with projections of its own for positions (share_att_key false) is not supported")
    if not {"c2p", "p2c"} <= set(terms := _parts(values.get("pos_att_type"))):
        raise UserError(f"a pos_att_type without both c2p and p2c (got {terms}) is not supported")
    farthest, buckets = (values.get(key) or -1 for key in ("max_relative_positions", "position_buckets"))
    return {
        "max_relative_positions": farthest if farthest > 0 else values["max_position_embeddings"],
        "position_buckets": buckets if buckets > 0 else None,
    }


class _Hooks(SwapHooks):
    def relative_positions(self, attention: Any) -> tuple[int | None, int | None]:
        fields = _relative_fields(vars(attention))
        return fields["max_relative_positions"], fields["position_buckets"]


class Deberta(Family):
    model_type, title = "deberta-v2", "DeBERTa-v3"
    names = Names(
        "DebertaV2",
        "deberta",
        modules={
            **BERT_MODULES,
            "relative_embeddings": "encoder.rel_embeddings.weight",
            "relative_norm": "encoder.LayerNorm",
        },
        beside=(),
    )
    swap = _Hooks(old_interface=True, disentangled=True)
    layout = replace(
        Bert.layout,
        qkv=("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"),
        position_dropout="attention.self.pos_dropout",
    )
    keys = keys_with(
        hidden_size=1536,
        heads=24,
        intermediate_size=6144,
        num_hidden_layers=24,
        vocab_size=128100,
        type_vocab_size=0,
        layer_norm_eps=1e-7,
    )
    fixed = {}
    extras = {"pooler_dropout": 0.0, "pooler_hidden_act": "gelu", "cls_dropout": None, "legacy": True}

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        if (values.get("conv_kernel_size") or 0) > 0:
            raise UserError("the convolution of DeBERTa-v2 (conv_kernel_size) is not supported")
        hidden, size = fields["hidden_size"], fields["hidden_size"] // fields["heads"]
        for key, needed in {
            "embedding_size": hidden,
            "pooler_hidden_size": hidden,
            "attention_head_size": size,
        }.items():
            if values.get(key) not in (None, needed):
                raise UserError(f"{key} must be {needed}, as follows from hidden_size; got {values[key]}")
        one_of("pooler_hidden_act", values.get("pooler_hidden_act", "gelu"), _POOLER_ACTIVATIONS)
        for key in ("pooler_dropout", "cls_dropout"):
            rate(key, values.get(key) or 0)
        return {
            **_relative_fields({**values, "max_position_embeddings": fields["max_position_embeddings"]}),
            "absolute_positions": bool(values.get("position_biased_input", True)),
            "relative_norm": "layer_norm" in _parts(values.get("norm_rel_ebd")),
            "tied": fields["tied"] or not values.get("legacy", True),
        }

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        """The buckets' reach is spelled out, since by default it would grow with a longer `max_position_embeddings`."""
        return {
            "relative_attention": True,
            "share_att_key": True,
            "pos_att_type": ["p2c", "c2p"],
            "max_relative_positions": config.layer.max_relative_positions,
            "position_buckets": config.layer.position_buckets or -1,
            "position_biased_input": config.absolute_positions,
            "norm_rel_ebd": "layer_norm" if config.relative_norm else "none",
        }

    def renamed(self, weights: Weights, config: EncoderConfig) -> Weights:
        """The published files hold a position table that nothing reads."""
        unused = () if config.has_position_table else (self.names.modules["positions"],)
        return {name: tensor for name, tensor in weights.items() if not name.endswith(unused)}

    def masked_lm(self, config: EncoderConfig) -> Head:
        if self.extra(config, "legacy"):
            return super().masked_lm(config)
        head, activation = "lm_predictions.lm_head", config.layer.activation
        return Head(f"{head}.decoder", f"{head}.dense", activation, f"{head}.LayerNorm", word_bias=f"{head}.bias")

    def classify(self, config: EncoderConfig) -> Head:
        activation, own = (
            _POOLER_ACTIVATIONS[self.extra(config, "pooler_hidden_act")],
            self.extra(config, "cls_dropout"),
        )
        return Head(
            "classifier",
            "pooler.dense",
            activation,
            dropout_before=self.extra(config, "pooler_dropout") or 0.0,
            dropout=config.layer.hidden_dropout_ratio if own is None else own,
        )
