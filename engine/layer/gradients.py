"""The C++ layer always gives twelve weight gradients, even to a model that keeps Q, K and V apart."""

from collections.abc import Sequence

from torch import Tensor

FUSED_COUNT = 12


def fuse_wanted(wanted: Sequence[bool]) -> list[bool]:
    if len(wanted) == FUSED_COUNT:
        return list(wanted)
    return [any(wanted[:3]), any(wanted[3:6]), *wanted[6:]]


def split_gradients(gradients: Sequence[Tensor | None], count: int) -> Sequence[Tensor | None]:
    """One for each of `count` parameters."""
    if count == FUSED_COUNT:
        return gradients
    thirds = [third for fused in gradients[:2] for third in ((None,) * 3 if fused is None else fused.chunk(3))]
    return [*thirds, *gradients[2:]]
