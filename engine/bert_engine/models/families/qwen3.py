"""Qwen3, whose embedders and rerankers are small decoders: Llama's layer with a norm on each head of Q and K."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from bert_engine.models.config import EncoderConfig, LocalAttention
from bert_engine.models.families.family import Head, keys_with
from bert_engine.models.families.gated import GatedHooks, Llama
from bert_engine.models.families.values import GLOBAL, LOCAL, Values, layer_types, rate, sliding_layers, whole_number


class _Hooks(GatedHooks):
    def rotation(self, attention: Any) -> tuple[float | None, int | None]:
        span = attention.sliding_window
        return super().rotation(attention)[0], None if span is None else span - 1

    def idle_mask(self, placeholder: Tensor) -> Any:
        return {GLOBAL: None, LOCAL: None}


class Qwen3(Llama):
    model_type, title, causal = "qwen3", "Qwen3", True
    names = replace(Llama.names, classes="Qwen3")
    swap = _Hooks(layer_class="DecoderLayer", stack_class="Model", rotary=True)
    layout = replace(Llama.layout, qk_norm=("self_attn.q_norm", "self_attn.k_norm"))
    keys = keys_with(
        without=("type_vocab_size", "hidden_dropout_ratio"),
        hidden_size=4096,
        heads=32,
        intermediate_size=22016,
        num_hidden_layers=32,
        vocab_size=151936,
        activation="silu",
        max_position_embeddings=32768,
        pad_token_id=None,
        tied=False,
        attn_dropout_ratio=("attention_dropout", 0.0),
        layer_norm_eps=("rms_norm_eps", 1e-6),
        attention_bias=("attention_bias", False),
    )
    fixed = {"is_causal": True}
    extras = {"classifier_dropout": None, "hidden_dropout": None, "token_classification_bias": True}

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        rate("hidden_dropout", values.get("hidden_dropout") or 0)
        own = super().read({"head_dim": 128, "num_key_value_heads": 32, **values}, fields)
        local = _local(values, fields["num_hidden_layers"], own["rotary_theta"])
        return {**own, "qk_norm": True, "mlp_bias": False, "local": local}

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        local = config.local
        window = {"use_sliding_window": True, "sliding_window": local.window + 1} if local else {}
        kinds = layer_types(local.layers if local else (), config.num_hidden_layers)
        return {**super().write(config), **window, "layer_types": kinds}

    def layer_config(self, config: EncoderConfig, index: int) -> dict[str, Any]:
        return {"window": config.local.window} if config.local and index in config.local.layers else {}

    def logit_score(self, config: EncoderConfig) -> Head:
        return Head("lm_head")

    def classify(self, config: EncoderConfig) -> Head:
        return Head("score", output_bias=False, pooling="last")

    def tag(self, config: EncoderConfig) -> Head:
        rates = (self.extra(config, "classifier_dropout"), self.extra(config, "hidden_dropout"), 0.1)
        dropout = next(one for one in rates if one is not None)
        return Head("score", output_bias=self.extra(config, "token_classification_bias"), dropout=dropout)


def _local(values: Values, count: int, theta: float) -> LocalAttention | None:
    """transformers counts a token's own key into its window."""
    span = values.get("sliding_window", 4096) if values.get("use_sliding_window") else None
    if values.get("layer_types") is not None:
        layers = sliding_layers(values["layer_types"], count)
    else:
        first = whole_number("max_window_layers", values.get("max_window_layers", 28), 0)
        layers = () if span is None else tuple(range(first, count))
    return LocalAttention(layers, whole_number("sliding_window", span) - 1, theta) if layers else None
