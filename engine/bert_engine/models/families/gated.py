"""What the families share whose layers transformers derives from Llama's: one theta, and a gate with its own matrix."""

from collections.abc import Mapping
from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.family import Family
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.layout import Layout
from bert_engine.models.families.values import Values, plain_theta, rope_parameters, theta_of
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
        hidden, heads = fields["hidden_size"], fields["heads"]
        if (size := values.get("head_dim")) is not None and size * heads != hidden:
            raise UserError(f"head_dim must be hidden_size / num_attention_heads; got {size}")
        if (shared := values.get("num_key_value_heads")) not in (None, heads):
            raise UserError(f"num_key_value_heads must be {heads}, as grouped queries are not supported; got {shared}")
        return {"rotary_theta": theta_of(values, self.default_theta)}

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        return {"rope_parameters": rope_parameters(config.layer.rotary_theta)}
