"""What the families share whose layers transformers derives from Llama's: one theta, and a gate with its own matrix."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.family import Dropouts, Family
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.layout import Layout
from bert_engine.models.families.names import Names
from bert_engine.models.families.values import Values, plain_theta, rope_parameters, theta_of, whole_number
from bert_engine.support.errors import UserError


class GatedHooks(SwapHooks):
    def rotation(self, attention: Any) -> tuple[float | None, int | None]:
        return plain_theta(attention.config.rope_parameters, None), None

    def running_layers(self, model: Any) -> list[Any]:
        return list(model.layers)[: model.config.num_hidden_layers]


class GatedRotary(Family):
    swap = GatedHooks(stack_class="Model", rotary=True)
    default_theta: float
    layout = Layout(
        attention="self_attn",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.o_proj",
        attention_norm="post_attention_layernorm",
        intermediate=("mlp.gate_proj", "mlp.up_proj"),
        output="mlp.down_proj",
        outer_norm="post_mlp_layernorm",
        activation="mlp.act_fn",
        gated=True,
        attention_output_dropout="post_attention_dropout",
        output_dropout="post_mlp_dropout",
        head_size="head_dim",
    )
    fixed: Mapping[str, Any] = {}

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        size, shared = values.get("head_dim"), values.get("num_key_value_heads")
        is_usual = size is None or whole_number("head_dim", size) * fields["heads"] == fields["hidden_size"]
        if shared is not None and fields["heads"] % whole_number("num_key_value_heads", shared):
            raise UserError(f"num_key_value_heads must divide num_attention_heads = {fields['heads']}; got {shared}")
        return {
            "rotary_theta": theta_of(values, self.default_theta),
            "head_size": None if is_usual else size,
            "kv_heads": None if shared == fields["heads"] else shared,
        }

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        return {"rope_parameters": rope_parameters(config.layer.rotary_theta)}


class Llama(GatedRotary):
    """Pre-RMSNorm, with dropout in the attention alone. It is no family by itself."""

    default_theta = 10_000.0
    names = Names("Llama", "model", "layers", {"words": "embed_tokens.weight", "norm": "norm"}, beside=())
    swap = replace(GatedRotary.swap, layer_class="DecoderLayer")
    layout = replace(
        GatedRotary.layout,
        outer_norm="input_layernorm",
        pre_layer_norm=True,
        attention_output_dropout=None,
        output_dropout=None,
    )

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        own = {"norm": "rms", "fp32_residual": True, "type_vocab_size": 0, "hidden_dropout_ratio": 0.0}
        return {**super().read(values, fields), **own}

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        shape = config.layer.attention
        return {**super().write(config), "num_key_value_heads": shape.kv_heads, "head_dim": shape.head_size}

    def dropouts(self, config: EncoderConfig) -> Dropouts:
        if rate := config.layer.hidden_dropout_ratio:
            raise UserError(
                f"hidden_dropout_ratio must be 0, since {self.title} has dropout in attention alone; got {rate}"
            )
        return super().dropouts(config)
