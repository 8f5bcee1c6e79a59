"""The list that a `torch.library` op returns cannot hold None."""

from collections.abc import Iterable

from torch import Tensor


def without_gaps(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def with_gaps(tensors: Iterable[Tensor], present: Iterable[object]) -> list[Tensor | None]:
    remaining = iter(tensors)
    return [next(remaining) if there else None for there in present]
