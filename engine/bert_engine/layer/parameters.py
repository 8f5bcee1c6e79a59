"""The table of a layer's parameters, which C++ holds, and the form in which a call brings them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from bert_engine.layer.config import TransformerConfig, native_fields
from bert_engine.native import extension

# For each row of the table: nothing, a tensor, or its blocks apart, as (query, key, value) or (gate, up).
Weights = Sequence[Tensor | tuple[Tensor, ...] | None]


class Parameter(NamedTuple):
    name: str
    shape: list[int]
    role: Literal["weight", "bias", "scale", "shift", "input"]
    present: bool
    blocks: list[int]  # the rows of each thing that is stacked in it: Q, K and V; or the gate and what it multiplies


def parameter_layout(config: TransformerConfig) -> tuple[Parameter, ...]:
    """Every parameter that a layer may have, in the order of a call's. The table's inputs follow them."""
    rows = (Parameter(*row) for row in extension().parameter_layout(native_fields(config)))
    return tuple(row for row in rows if row.role != "input")


def flattened(weights: Weights) -> tuple[list[Tensor], list[int]]:
    """The tensors, and how many of them make up each parameter."""
    tensors: list[Tensor] = []
    parts = []
    for weight in weights:
        if weight is None:
            parts.append(0)
        elif isinstance(weight, tuple):
            tensors += weight
            parts.append(len(weight))
        else:
            tensors.append(weight)
            parts.append(1)
    return tensors, parts
