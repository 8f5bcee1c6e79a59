"""The arguments that a forward and its backward share."""

from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    """In the order of the C++ `Call`, which describes them."""

    x: Tensor
    parameters: list[Tensor]
    parts: list[int]
    dtype: torch.dtype
    adapters: list[float] | None
    bias: Tensor | None
    cu_seqlens: Tensor | None
    positions: Tensor | None
    frequencies: Tensor | None
    dropout_key: Tensor | None
    max_seqlen: int | None
    causal: bool
    bias_is_learned: bool
    fp8: bool


# The same, for `torch.library`.
SCHEMA = (
    "Tensor x, Tensor[] parameters, int[] parts, ScalarType dtype, float[]? adapters, Tensor? bias, "
    "Tensor? cu_seqlens, Tensor? positions, Tensor? frequencies, Tensor? dropout_key, "
    "SymInt? max_seqlen, bool causal, bool bias_is_learned, bool fp8"
)
