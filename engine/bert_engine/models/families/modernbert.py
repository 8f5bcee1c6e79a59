"""ModernBERT: pre-LN, gated and rotary, with a window in most layers and by default no biases."""

import math
from typing import Any

from torch import Tensor, nn

from bert_engine.models.config import EncoderConfig, LocalAttention
from bert_engine.models.families.family import Dropouts, Family, Head, Role, keys_with
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.layout import Layout
from bert_engine.models.families.names import Names
from bert_engine.models.families.values import (
    ACTIVATIONS,
    GLOBAL,
    LOCAL,
    Values,
    layer_types,
    one_of,
    plain_theta,
    rate,
    rope_parameters,
    sliding_layers,
    whole_number,
)
from bert_engine.support.errors import UserError


def local_layers(count: int, global_every: int) -> tuple[int, ...]:
    return tuple(index for index in range(count) if index % global_every)


def global_every(config: EncoderConfig) -> int | None:
    """None where the global layers follow no such rule."""
    count, local = config.num_hidden_layers, config.local.layers if config.local else ()
    return next((every for every in (3, *range(1, count + 1)) if local_layers(count, every) == local), None)


class _Hooks(SwapHooks):
    def rotation(self, attention: Any) -> tuple[float | None, int | None]:
        settings, is_local = vars(attention.config), attention.sliding_window is not None
        theta = plain_theta(settings["rope_parameters"][LOCAL if is_local else GLOBAL], None)
        return theta, settings["local_attention"] // 2 if is_local else None

    def idle_mask(self, placeholder: Tensor) -> Any:
        return {GLOBAL: None, LOCAL: None}


class ModernBert(Family):
    model_type, title = "modernbert", "ModernBERT"
    swap = _Hooks(layer_class="EncoderLayer", stack_class="Model", rotary=True)
    layout = Layout(
        attention="attn",
        qkv=("attn.Wqkv",),
        attention_output="attn.Wo",
        attention_norm="mlp_norm",
        intermediate=("mlp.Wi",),
        output="mlp.Wo",
        outer_norm="attn_norm",
        activation="mlp.act",
        gated=True,
        pre_layer_norm=True,
        attention_output_dropout="attn.out_drop",
        activation_dropout="mlp.drop",
        head_size="head_dim",
    )
    names = Names(
        "ModernBert",
        "model",
        layers="layers",
        modules={
            "words": "embeddings.tok_embeddings.weight",
            "embedding_norm": "embeddings.norm",
            "norm": "final_norm",
        },
        beside=(),
    )
    keys = keys_with(
        without=("type_vocab_size",),
        intermediate_size=1152,
        num_hidden_layers=22,
        vocab_size=50368,
        max_position_embeddings=8192,
        pad_token_id=50283,
        activation=("hidden_activation", "gelu"),
        attn_dropout_ratio=("attention_dropout", 0.0),
        hidden_dropout_ratio=("mlp_dropout", 0.0),
        layer_norm_eps=("norm_eps", 1e-5),
        attention_bias=("attention_bias", False),
        mlp_bias=("mlp_bias", False),
        norm_bias=("norm_bias", False),
    )
    fixed = {"is_causal": False}
    extras = {
        "initializer_cutoff_factor": 2.0,
        "decoder_bias": True,
        "classifier_pooling": "cls",
        "classifier_dropout": 0.0,
        "classifier_bias": False,
        "classifier_activation": "gelu",
        # transformers would assume those of the published tokenizer.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
    }

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        one_of("classifier_pooling", values.get("classifier_pooling", "cls"), ("cls", "mean"))
        one_of("classifier_activation", values.get("classifier_activation", "gelu"), ACTIVATIONS)
        theta = _theta(values, GLOBAL, values.get("global_rope_theta", 160_000))
        local = None
        if layers := _local_layers(values, fields["num_hidden_layers"]):
            span = whole_number("local_attention", values.get("local_attention", 128), 2)
            window = whole_number("sliding_window", values.get("sliding_window") or span // 2)
            local_theta = _theta(values, LOCAL, values.get("local_rope_theta", 10_000) or theta)
            local = LocalAttention(layers, window, local_theta)
        return {
            "rotary_theta": theta,
            "local": local,
            "fp32_residual": True,
            "type_vocab_size": 0,
            "embedding_norm": True,
            "embedding_dropout": rate("embedding_dropout", values.get("embedding_dropout", 0.0)),
        }

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        """In both spellings, since transformers 4 and other readers know the old one alone."""
        theta, local = config.layer.rotary_theta, config.local
        layers, local_theta = (local.layers, local.rotary_theta) if local else ((), theta)
        values = {
            "layer_types": layer_types(layers, config.num_hidden_layers),
            "rope_parameters": {GLOBAL: rope_parameters(theta), LOCAL: rope_parameters(local_theta)},
            "global_attn_every_n_layers": global_every(config),
            "global_rope_theta": theta,
            "local_rope_theta": local_theta,
            "local_attention": 2 * local.window if local else None,
            "embedding_dropout": self.embedding_dropout(config),
        }
        return {key: value for key, value in values.items() if value is not None}

    def initialize(self, weight: Tensor, role: Role, config: EncoderConfig) -> None:
        usual = config.layer.initializer_range
        residual = usual / math.sqrt(2 * config.num_hidden_layers)
        std = {"input": usual, "residual": residual, "classifier": config.layer.hidden_size**-0.5}[role]
        limit = std * (self.extra(config, "initializer_cutoff_factor") or 3)
        nn.init.trunc_normal_(weight, std=std, a=-limit, b=limit)

    def layer_config(self, config: EncoderConfig, index: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"input_norm": index > 0}  # The embeddings' norm serves the first layer.
        if config.local and index in config.local.layers:
            fields |= {"window": config.local.window, "rotary_theta": config.local.rotary_theta}
        return fields

    def dropouts(self, config: EncoderConfig) -> Dropouts:
        return super().dropouts(config)._replace(attention_output=config.layer.attn_dropout_ratio)

    def masked_lm(self, config: EncoderConfig) -> Head:
        bias = "decoder.bias" if self.extra(config, "decoder_bias") else None
        return self.tag(config)._replace(output="decoder", dropout=0.0, word_bias=bias)

    def classify(self, config: EncoderConfig) -> Head:
        pooling = "mean" if self.extra(config, "classifier_pooling") == "mean" else "first"
        return self.tag(config)._replace(pooling=pooling)

    def answer(self, config: EncoderConfig) -> Head:
        return self.tag(config)

    def tag(self, config: EncoderConfig) -> Head:
        activation = ACTIVATIONS[self.extra(config, "classifier_activation")]
        bias, dropout = self.extra(config, "classifier_bias"), self.extra(config, "classifier_dropout") or 0.0
        return Head("classifier", "head.dense", activation, "head.norm", dense_bias=bias, dropout=dropout)


def _theta(values: Values, kind: str, default: Any) -> Any:
    own = (values.get("rope_parameters") or {}).get(kind) or {}
    outside = {"partial_rotary_factor": values.get("partial_rotary_factor")}
    theta = plain_theta({**outside, **own, **(values.get("rope_scaling") or {})}, default)
    if not isinstance(theta, int | float) or not 0 < theta < math.inf:
        raise UserError(f"the rope_theta of {kind} must be a positive number; got {theta!r}")
    return theta


def _local_layers(values: Values, count: int) -> tuple[int, ...]:
    if (kinds := values.get("layer_types")) is None:
        key = "global_attn_every_n_layers"
        return local_layers(count, whole_number(key, values.get(key, 3)))
    return sliding_layers(kinds, count)
