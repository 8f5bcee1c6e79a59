"""DeepSpeed's transformer config and layer, with its names, defaults and meanings, on our layer."""

import dataclasses
import difflib
import functools
import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bert_engine.layer.config import OPTIONS, TransformerConfig
from bert_engine.layer.functional import run_layer
from bert_engine.layer.module import TransformerLayer
from bert_engine.support.errors import UserError

__all__ = ["DeepSpeedTransformerConfig", "DeepSpeedTransformerLayer"]

_UNSET = -1
_INITIAL = ("query", "key", "value", "attention output", "attention norm", "intermediate", "output", "norm")
_REPORTED = ("V_W", "V_B", "O_W", "O_B", "N2_W", "N2_B", "int_W", "int_B", "out_W", "out_B", "norm_W", "norm_B")


@dataclasses.dataclass(eq=False)
class DeepSpeedTransformerConfig:
    """It is checked and read when a layer is made from it. docs/migrating.md describes the fields."""

    batch_size: int = _UNSET
    hidden_size: int = _UNSET
    intermediate_size: int = _UNSET
    heads: int = _UNSET
    attn_dropout_ratio: float = _UNSET
    hidden_dropout_ratio: float = _UNSET
    num_hidden_layers: int = _UNSET
    initializer_range: float = _UNSET
    layer_norm_eps: float = 1e-12
    local_rank: int = _UNSET
    seed: int = _UNSET
    fp16: bool = False
    pre_layer_norm: bool = True
    normalize_invertible: bool = False
    gelu_checkpoint: bool = False
    adjust_init_range: bool = True
    attn_dropout_checkpoint: bool = False
    stochastic_mode: bool = False
    return_tuple: bool = False
    training: bool = True
    test_gemm: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        if self.intermediate_size in (_UNSET, 0, None) and self.hidden_size not in (_UNSET, None):
            self.intermediate_size = 4 * self.hidden_size

    @classmethod
    def from_dict(cls, json_object: Mapping[str, Any]) -> "DeepSpeedTransformerConfig":
        """Other keys become attributes, as in DeepSpeed, since a model's whole config is often passed."""
        config, known = cls(), [field.name for field in dataclasses.fields(cls)]
        for key, value in json_object.items():
            if key not in known and (close := difflib.get_close_matches(key, known, n=1, cutoff=0.88)):
                warnings.warn(f"{key} has no effect on the layer; did you mean {close[0]}?", stacklevel=2)
            setattr(config, key, value)
        config.__post_init__()
        return config

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> "DeepSpeedTransformerConfig":
        """In UTF-8 or UTF-16."""
        try:
            values = json.loads(Path(json_file).read_bytes())
        except ValueError as error:
            raise UserError(f"{json_file} is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise UserError(f"{json_file} must hold a JSON object; got {type(values).__name__}")
        return cls.from_dict(values)

    def _create_layer(self) -> TransformerLayer:
        return DeepSpeedTransformerLayer(self)


def _translate(config: DeepSpeedTransformerConfig) -> TransformerConfig:
    def given(name: str, otherwise: Any) -> Any:
        return otherwise if getattr(config, name) == _UNSET else getattr(config, name)

    options: dict[str, Any] = {name: _flag(config, name) for name in OPTIONS}
    return TransformerConfig(
        hidden_size=config.hidden_size,
        heads=config.heads,
        intermediate_size=given("intermediate_size", None),
        attn_dropout_ratio=given("attn_dropout_ratio", 0.0),
        hidden_dropout_ratio=given("hidden_dropout_ratio", 0.0),
        layer_norm_eps=config.layer_norm_eps,
        initializer_range=given("initializer_range", TransformerConfig.initializer_range),
        activation="gelu_tanh",
        dtype="fp16" if _flag(config, "fp16") else "fp32",
        pre_layer_norm=_flag(config, "pre_layer_norm"),
        **options,
    )


def _flag(config: DeepSpeedTransformerConfig, name: str) -> bool:
    value = getattr(config, name)
    if value not in (0, 1):
        raise UserError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def _asks_for_something(value: object) -> bool:
    """Hugging Face's encoders pass None, False or a list of None for what they do not want."""
    if isinstance(value, list | tuple):
        return any(map(_asks_for_something, value))
    return value is not None and value is not False


def _reporting_to(grads: list[list[Any]], weights: list[Tensor]) -> list[Tensor]:
    """The hooks are on views, so that they end with the call."""
    if not isinstance(grads, list):
        raise TypeError(f"grads must be a list or None; got {type(grads).__name__}")

    def report(name: str, gradient: Tensor) -> None:
        grads.append([(gradient.chunk(3)[2] if name.startswith("V_") else gradient).clone(), name])

    views = [weight.view_as(weight) for weight in weights]
    for name, view in zip(_REPORTED, views, strict=True):
        if view.requires_grad and torch.is_grad_enabled():
            view.register_hook(functools.partial(report, name))
    return views


class DeepSpeedTransformerLayer(TransformerLayer):
    def __init__(
        self,
        config: DeepSpeedTransformerConfig,
        initial_weights: Sequence[Tensor] | None = None,
        initial_biases: Sequence[Tensor] | None = None,
    ) -> None:
        """The lists are copied. Each holds eight tensors, in the order of `_INITIAL`."""
        if not isinstance(config, DeepSpeedTransformerConfig):
            raise TypeError(f"config must be a DeepSpeedTransformerConfig; got {type(config).__name__}")
        self._deepspeed_config = config
        super().__init__(_translate(config))
        if config.seed >= 0:
            self._handle = dataclasses.replace(self._handle, dropout_seed=(config.seed + 1) % 2**61)
        if initial_weights is not None or initial_biases is not None:
            self._start_from("initial_weights", initial_weights, self._weights()[0::2])
            self._start_from("initial_biases", initial_biases, self._weights()[1::2])
        if config.local_rank >= 0 and torch.cuda.is_available():
            torch.cuda.set_device(config.local_rank)
        self.train(_flag(config, "training"))

    @property
    def config(self) -> DeepSpeedTransformerConfig:  # type: ignore[override]
        return self._deepspeed_config

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.config.adjust_init_range and self.config.num_hidden_layers > 0:
            for weight in (self.attn_ow, self.output_w):
                weight.detach().div_(math.sqrt(2 * self.config.num_hidden_layers))

    def _start_from(self, name: str, given: Sequence[Tensor] | None, parameters: list[Tensor]) -> None:
        if given is None or len(given) != len(_INITIAL):
            got = None if given is None else len(given)
            raise ValueError(f"{name} must hold eight tensors ({', '.join(_INITIAL)}); got {got}")
        for role, tensor, place in zip(_INITIAL, given, [*parameters[0].chunk(3), *parameters[1:]], strict=True):
            if not isinstance(tensor, Tensor) or tensor.shape != place.shape:
                came = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
                raise ValueError(f"the {role} tensor of {name} must be {list(place.shape)}; got {came}")
        self.to(given[0].device, torch.float16 if self.config.fp16 else given[0].dtype)
        for parameter, parts in zip(parameters, [list(given)[:3], *zip(list(given)[3:])], strict=True):
            parameter.detach().copy_(torch.cat([part.detach() for part in parts]))
            parameter.requires_grad_(any(part.requires_grad or not isinstance(part, nn.Parameter) for part in parts))

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Tensor | None = None,
        layer_head_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        past_key_value: object = None,
        output_attentions: bool = False,
        grads: list[list[Any]] | None = None,
    ) -> Tensor | tuple[Tensor]:
        """`attention_mask` is additive, [batch, 1, 1, seq]. Hugging Face's arguments must ask for nothing.

        This call's backward appends a `[gradient, name]` to `grads` for each parameter.
        """
        unsupported = {
            "head_mask": head_mask,
            "layer_head_mask": layer_head_mask,
            "encoder_hidden_states": encoder_hidden_states,
            "encoder_attention_mask": encoder_attention_mask,
            "past_key_value": past_key_value,
            "output_attentions": output_attentions,
        }
        for name, value in unsupported.items():
            if _asks_for_something(value):
                raise ValueError(f"DeepSpeedTransformerLayer does not support {name}; leave it out")
        weights = self._weights() if grads is None else _reporting_to(grads, self._weights())
        output = run_layer(self._handle, weights, hidden_states, attention_mask, training=self.training)
        return (output,) if self.config.return_tuple else output
