"""TransformerConfig, and reading one from a mapping or a file."""

import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from engine.errors import UserError
from engine.native import extension

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# They trade memory, time and repeatability, and leave the model as it is.
OPTIONS = ("gelu_checkpoint", "normalize_invertible", "attn_dropout_checkpoint", "stochastic_mode", "test_gemm")

_SIZES = ("hidden_size", "heads", "intermediate_size", "batch_size", "max_seq_length")
_RATIOS = ("attn_dropout_ratio", "hidden_dropout_ratio")
_SCALES = ("layer_norm_eps", "initializer_range")
_FLAGS = ("pre_layer_norm", *OPTIONS)
_DEEPSPEED_ONLY = ("fp16", "seed", "local_rank", "adjust_init_range", "return_tuple", "training")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """One encoder layer, with BERT's defaults. docs/layer.md describes each field."""

    hidden_size: int
    heads: int
    intermediate_size: int = None  # type: ignore[assignment]  # 4 x hidden_size
    attn_dropout_ratio: float = 0.1
    hidden_dropout_ratio: float = 0.1
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    pre_layer_norm: bool = False
    activation: str = "gelu"
    dtype: str = "fp32"
    batch_size: int | None = None
    max_seq_length: int | None = None
    gelu_checkpoint: bool = False
    normalize_invertible: bool = False
    attn_dropout_checkpoint: bool = False
    stochastic_mode: bool = False
    test_gemm: bool = False

    def __post_init__(self) -> None:
        for name in _SIZES:
            value = getattr(self, name)
            if value is not None or name in ("hidden_size", "heads"):
                self._require(name, _is(value, numbers.Integral) and 0 < value < 2**31, "a positive integer")
                self._set(name, int(value))
        for name in (*_RATIOS, *_SCALES):
            value, top = getattr(self, name), 1 if name in _RATIOS else math.inf
            needed = "at least 0 and below 1" if name in _RATIOS else "a finite number, at least 0"
            self._require(name, _is(value, numbers.Real) and 0 <= value < top, needed)
            self._set(name, float(value))
        for name in _FLAGS:
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("heads", self.hidden_size % self.heads == 0, f"a divisor of hidden_size = {self.hidden_size}")
        self._set("intermediate_size", self.intermediate_size or 4 * self.hidden_size)
        self._set("dtype", next((name for name, dtype in DTYPES.items() if dtype is self.dtype), self.dtype))  # type: ignore[comparison-overlap,unused-ignore]
        self._require("dtype", self.dtype in list(DTYPES), "fp32, fp16 or bf16")
        activations = extension().activation_names()
        self._require("activation", self.activation in activations, f"one of {', '.join(activations)}")
        self._set("activation", activations[activations.index(self.activation)])  # a plain str, where an enum came

    def _require(self, name: str, holds: bool, needed: str) -> None:
        if not holds:
            raise UserError(f"{name} must be {needed}; got {getattr(self, name)!r}")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def read_config(source: Mapping[str, Any] | str | os.PathLike[str]) -> TransformerConfig:
    """From a mapping, or from the path of a YAML or JSON file that holds one."""
    if isinstance(source, Mapping):
        return _from_mapping(source)
    from engine.yaml_mapping import read_mapping

    values = read_mapping(Path(source))
    try:
        return _from_mapping(values)
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


def _from_mapping(values: Mapping[str, Any]) -> TransformerConfig:
    known = [field.name for field in dataclasses.fields(TransformerConfig)]
    if foreign := [key for key in values if key in _DEEPSPEED_ONLY]:
        raise UserError(
            f"{foreign[0]} is a key of DeepSpeed's config, whose defaults are another model (pre-LN, tanh GELU); "
            "pass an engine.compat.deepspeed.DeepSpeedTransformerConfig to keep its meanings"
        )
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(str(key).lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise UserError(f"unknown key {key}; {hint}")
    if missing := [key for key in ("hidden_size", "heads") if key not in values]:
        raise UserError(f"{missing[0]} is required")
    return TransformerConfig(**{key: _as_meant(key, value) for key, value in values.items()})


def _as_meant(key: str, value: Any) -> Any:
    """A file's values come as text, and to YAML even 1e-12 is text. What cannot be read is left to be refused."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if key in _FLAGS:
        return {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}.get(text, value)
    try:
        number = float(text)
    except ValueError:
        return text
    return int(number) if key in _SIZES and number.is_integer() else number
