"""Low-rank adapters (LoRA) on the layer's linear ops. Their parameters are the caller's."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# Each target's `Step` in C++, and the block of that weight's rows, or -1 for all of them.
_TARGETS = {
    "qkv": (0, -1),
    "query": (0, 0),
    "key": (0, 1),
    "value": (0, 2),
    "attention_output": (1, -1),
    "intermediate": (3, -1),
    "gate": (3, 0),
    "up": (3, 1),
    "output": (4, -1),
}


class Adapter(NamedTuple):
    """Adds `scale * dropout(x) @ a.T @ b.T` to the output of `target`."""

    target: str
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    dropout: float = 0.0


def described(adapters: Sequence[Adapter]) -> tuple[list[Tensor], list[float]]:
    """Their tensors, and all else as the one list of numbers that a `torch.library` op can take."""
    tensors: list[Tensor] = []
    numbers: list[float] = []
    for target, a, b, scale, dropout in adapters:
        if target not in _TARGETS:
            raise ValueError(f"an adapter's target must be one of {', '.join(_TARGETS)}; got {target!r}")
        if not isinstance(a, Tensor) or not isinstance(b, Tensor):
            raise TypeError(f"an adapter takes two tensors; got {type(a).__name__} and {type(b).__name__}")
        if not 0 <= dropout < 1:
            raise ValueError(f"an adapter's dropout must be at least 0 and below 1; got {dropout!r}")
        step, block = _TARGETS[target]
        tensors += (a, b)
        numbers += (float(step), float(block), float(scale), float(dropout))
    return tensors, numbers
