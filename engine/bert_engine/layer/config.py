"""TransformerConfig, and reading one from a mapping or a file."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import AfterValidator, Field, create_model

from bert_engine.native import extension
from bert_engine.support.errors import UserError
from bert_engine.support.validation import Settings, validate

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# They trade memory, time and repeatability, and leave the model as it is.
OPTIONS = ("gelu_checkpoint", "normalize_invertible", "attn_dropout_checkpoint", "stochastic_mode", "test_gemm")

_DEEPSPEED_ONLY = ("fp16", "seed", "local_rank", "adjust_init_range", "return_tuple", "training")
_MOST_NORMED_HEAD_SIZE = 1024

Size = Annotated[int, Field(gt=0, lt=2**31)]
Reach = Annotated[int, Field(gt=0, lt=2**24)]
Distance = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
Ratio = Annotated[float, Field(ge=0, lt=1)]
Scale = Annotated[float, Field(ge=0)]


def _one_of(*names: str) -> Callable[[str], str]:
    def chosen(value: str) -> str:
        if (name := value.strip().lower()) not in names:
            raise ValueError(f"must be one of {', '.join(names)}; got {value!r}")
        return name

    return chosen


def _known_activation(value: str) -> str:
    return _one_of(*extension().activation_names())(value)


def require(name: str, value: object, holds: bool, needed: str) -> None:
    if not holds:
        raise UserError(f"{name} must be {needed}; got {value!r}")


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
    hidden_size: Size
    heads: Size
    kv_heads: Size | None = None
    head_size: Size | None = None
    qk_norm: bool = False
    intermediate_size: Size = None  # type: ignore[assignment]  # 4 x hidden_size
    attn_dropout_ratio: Ratio = 0.1
    hidden_dropout_ratio: Ratio = 0.1
    layer_norm_eps: Scale = 1e-12
    initializer_range: Scale = 0.02
    pre_layer_norm: bool = False
    activation: Annotated[str, AfterValidator(_known_activation)] = "gelu"
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    norm: Annotated[str, AfterValidator(_one_of("layer", "rms"))] = "layer"
    input_norm: bool = True
    rotary_theta: Positive | None = None
    window: Distance | None = None
    max_relative_positions: Reach | None = None
    position_buckets: Reach | None = None
    fp32_residual: bool = False
    fp8: bool = False
    dtype: Annotated[str, AfterValidator(_one_of(*DTYPES))] = "fp32"
    batch_size: Size | None = None
    max_seq_length: Size | None = None
    gelu_checkpoint: bool = False
    normalize_invertible: bool = False
    attn_dropout_checkpoint: bool = False
    stochastic_mode: bool = False
    test_gemm: bool = False

    def __post_init__(self) -> None:
        own = {name: getattr(self, name) for name in _SCHEMA.model_fields}  # A subclass checks the fields that it adds.
        vars(self).update(_validated(own))
        vars(self)["intermediate_size"] = self.intermediate_size or 4 * self.hidden_size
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


def _schema_field(field: dataclasses.Field[Any]) -> Any:
    kind: Any = field.type
    return (
        kind | None if field.default is None else kind,
        ... if field.default is dataclasses.MISSING else field.default,
    )


_SCHEMA: type[Settings] = create_model(
    "TransformerConfig",
    __base__=Settings,
    **{field.name: _schema_field(field) for field in dataclasses.fields(TransformerConfig)},
)


def _validated(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns plain values for every field, from text, NumPy's numbers and torch's types."""
    name = next((name for name, dtype in DTYPES.items() if dtype is values.get("dtype")), None)
    return dict(validate(_SCHEMA, {**values, "dtype": name} if name else values))


def native_fields(config: TransformerConfig) -> dict[str, Any]:
    """What the C++ `LayerConfig` is read from."""
    fields = {name: getattr(config, name) for name in _SCHEMA.model_fields if name != "initializer_range"}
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
    if foreign := [key for key in values if key in _DEEPSPEED_ONLY]:
        raise UserError(
            f"{foreign[0]} is a key of DeepSpeed's config, whose defaults are another model (pre-LN, tanh GELU); "
            "pass a bert_engine.compat.deepspeed.DeepSpeedTransformerConfig to keep its meanings"
        )
    return TransformerConfig(**_validated(values))
