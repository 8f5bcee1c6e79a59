"""TransformerConfig, and reading one from a mapping or a file."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import torch

from bert_engine.layer.rules import DISTANCE, FLAG, POSITIVE, RATIO, REACH, SCALE, SIZE, Choice, Number, require
from bert_engine.native import extension
from bert_engine.support.errors import UserError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# They trade memory, time and repeatability, and leave the model as it is.
OPTIONS = ("gelu_checkpoint", "normalize_invertible", "attn_dropout_checkpoint", "stochastic_mode", "test_gemm")

_DEEPSPEED_ONLY = ("fp16", "seed", "local_rank", "adjust_init_range", "return_tuple", "training")
_MOST_NORMED_HEAD_SIZE = 1024


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of Q, K and V."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """One encoder layer, with BERT's defaults. docs/layer.md describes each field."""

    # A default is also what a config that was pickled without the field reads.
    hidden_size: Annotated[int, SIZE]
    heads: Annotated[int, SIZE]
    kv_heads: Annotated[int | None, SIZE] = None
    head_size: Annotated[int | None, SIZE] = None
    qk_norm: Annotated[bool, FLAG] = False
    intermediate_size: Annotated[int, SIZE] = None  # type: ignore[assignment]  # 4 x hidden_size
    attn_dropout_ratio: Annotated[float, RATIO] = 0.1
    hidden_dropout_ratio: Annotated[float, RATIO] = 0.1
    layer_norm_eps: Annotated[float, SCALE] = 1e-12
    initializer_range: Annotated[float, SCALE] = 0.02
    pre_layer_norm: Annotated[bool, FLAG] = False
    activation: Annotated[str, Choice(lambda: extension().activation_names())] = "gelu"
    attention_bias: Annotated[bool, FLAG] = True
    mlp_bias: Annotated[bool, FLAG] = True
    norm_bias: Annotated[bool, FLAG] = True
    norm: Annotated[str, Choice(lambda: ("layer", "rms"))] = "layer"
    input_norm: Annotated[bool, FLAG] = True
    rotary_theta: Annotated[float | None, POSITIVE] = None
    window: Annotated[int | None, DISTANCE] = None
    max_relative_positions: Annotated[int | None, REACH] = None
    position_buckets: Annotated[int | None, REACH] = None
    fp32_residual: Annotated[bool, FLAG] = False
    fp8: Annotated[bool, FLAG] = False
    dtype: Annotated[str, Choice(DTYPES.keys)] = "fp32"
    batch_size: Annotated[int | None, SIZE] = None
    max_seq_length: Annotated[int | None, SIZE] = None
    gelu_checkpoint: Annotated[bool, FLAG] = False
    normalize_invertible: Annotated[bool, FLAG] = False
    attn_dropout_checkpoint: Annotated[bool, FLAG] = False
    stochastic_mode: Annotated[bool, FLAG] = False
    test_gemm: Annotated[bool, FLAG] = False

    def __post_init__(self) -> None:
        values = vars(self)
        values["dtype"] = next((name for name, dtype in DTYPES.items() if dtype is values["dtype"]), self.dtype)
        for field in dataclasses.fields(TransformerConfig):  # a subclass checks its own
            if values[field.name] is not None or field.default is not None:
                values[field.name] = _RULES[field.name].checked(field.name, values[field.name])
        values["intermediate_size"] = self.intermediate_size or 4 * self.hidden_size
        self._check_heads()
        self._check_relative_positions()

    @property
    def attention(self) -> AttentionShape:
        """The attention's sizes, with the defaults of `kv_heads` and `head_size` filled in."""
        return AttentionShape(self.heads, self.kv_heads or self.heads, self.head_size or self.hidden_size // self.heads)

    @property
    def relative_rows(self) -> int:
        """The rows of the `relative_embeddings` that a call must bring; 0 for none."""
        return 2 * (self.position_buckets or self.max_relative_positions or 0)

    def _check_heads(self) -> None:
        heads, kv_heads, size = self.attention
        divides = self.head_size is not None or self.hidden_size % heads == 0
        require("heads", heads, divides, f"a divisor of hidden_size = {self.hidden_size}")
        require("kv_heads", kv_heads, heads % kv_heads == 0, f"a divisor of heads = {heads}")
        require("head_size", size, heads * size < 2**29, f"below 2^29 / heads = {2**29 // heads}")
        needed = f"None for the odd head size {size}, since it turns pairs of columns"
        require("rotary_theta", self.rotary_theta, self.rotary_theta is None or size % 2 == 0, needed)
        needed = f"False for a head size above {_MOST_NORMED_HEAD_SIZE}"
        require("qk_norm", self.qk_norm, not self.qk_norm or size <= _MOST_NORMED_HEAD_SIZE, needed)

    def _check_relative_positions(self) -> None:
        farthest, buckets = self.max_relative_positions, self.position_buckets
        if farthest is None:
            require("position_buckets", buckets, buckets is None, "None without max_relative_positions")
            return
        needed = f"from 2 to 2 x max_relative_positions - 3 = {2 * farthest - 3}"
        require("position_buckets", buckets, buckets is None or 1 <= buckets // 2 < farthest - 1, needed)
        is_plain = self.rotary_theta is None and not self.qk_norm and self.attention.kv_heads == self.heads
        needed = "None beside rotary_theta, qk_norm or fewer kv_heads than heads"
        require("max_relative_positions", farthest, is_plain, needed)


_RULES: dict[str, Number | Choice] = {
    field.name: get_args(field.type)[1] for field in dataclasses.fields(TransformerConfig)
}


def native_fields(config: TransformerConfig) -> dict[str, Any]:
    """What the C++ `LayerConfig` is read from."""
    fields = {name: getattr(config, name) for name in _RULES if name != "initializer_range"}
    fields["kv_heads"], fields["head_size"] = config.attention.kv_heads, config.attention.head_size
    fields["attention_output_dropout"] = config.hidden_dropout_ratio
    fields["activation_dropout"] = 0.0
    fields["expected_tokens"] = (config.batch_size or 0) * (config.max_seq_length or 0)
    return fields


def read_config(source: Mapping[str, Any] | str | os.PathLike[str]) -> TransformerConfig:
    """From a mapping, or from the path of a YAML or JSON file that holds one."""
    if isinstance(source, Mapping):
        return _from_mapping(source)
    from bert_engine.support.yaml_mapping import read_mapping

    values = read_mapping(Path(source))
    try:
        return _from_mapping(values)
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


def _from_mapping(values: Mapping[str, Any]) -> TransformerConfig:
    known = list(_RULES)
    if foreign := [key for key in values if key in _DEEPSPEED_ONLY]:
        raise UserError(
            f"{foreign[0]} is a key of DeepSpeed's config, whose defaults are another model (pre-LN, tanh GELU); "
            "pass a bert_engine.compat.deepspeed.DeepSpeedTransformerConfig to keep its meanings"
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
    """A file's values come as text, and to YAML even 1e-12 is text."""
    return _RULES[key].from_text(value.strip().lower()) if isinstance(value, str) else value
