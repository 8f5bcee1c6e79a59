"""Values of a config.json that several families spell alike."""

from collections.abc import Collection, Mapping
from typing import Any

from bert_engine.support.errors import UserError

Values = Mapping[str, Any]

GLOBAL, LOCAL = "full_attention", "sliding_attention"  # the layer_types

# Ours, by transformers' name. Where several give the same, the first is the one to write.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "leaky_relu": "leaky_relu",
    "relu2": "squared_relu",
    "silu": "silu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "swish": "silu",
}
GATED_ACTIVATIONS = {"gelu": "geglu", "silu": "swiglu", "sigmoid": "glu", "gelu_python": "geglu", "swish": "swiglu"}


def one_of(key: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise UserError(f"{key} must be one of {', '.join(allowed)}; got {value}")
    return value


def whole_number(key: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, int) or value < least:
        raise UserError(f"{key} must be a whole number, at least {least}; got {value!r}")
    return value


def rate(key: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise UserError(f"{key} must be at least 0 and below 1; got {value!r}")
    return value


def plain_theta(parameters: Values, default: Any) -> Any:
    """The theta in one set of `rope_parameters`, which must describe the plain rotation of the whole head."""
    if (kind := parameters.get("rope_type", parameters.get("type", "default"))) != "default":
        raise UserError(f"rope scaling (rope_type {kind}) is not supported")
    if (share := parameters.get("partial_rotary_factor")) not in (None, 1):
        raise UserError(f"a partial rotation (partial_rotary_factor {share}) is not supported")
    return parameters.get("rope_theta") or default


def theta_of(values: Values, default: float) -> Any:
    """For a model with one theta, in the spelling of transformers 4 or 5."""
    parameters = values.get("rope_scaling") or values.get("rope_parameters") or {}
    outside = {key: values[key] for key in ("rope_theta", "partial_rotary_factor") if key in values}
    return plain_theta({**outside, **parameters}, default)


def sliding_layers(kinds: Any, count: int) -> tuple[int, ...]:
    """Returns the numbers of the layers that have a window, from `layer_types`."""
    if not isinstance(kinds, list) or len(kinds) != count:
        raise UserError(f"layer_types must be a list of num_hidden_layers = {count} names; got {kinds!r:.80}")
    return tuple(index for index, kind in enumerate(kinds) if one_of("layer_types", kind, (GLOBAL, LOCAL)) == LOCAL)


def layer_types(sliding: Collection[int], count: int) -> list[str]:
    return [LOCAL if index in sliding else GLOBAL for index in range(count)]


def rope_parameters(theta: float | None) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": theta}
