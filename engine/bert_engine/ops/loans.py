"""How an Engine hands the fused ops its half-precision weights and fp32 gradient buffers.

Loans hold only while the Engine runs a forward or a backward. At any other time the ops read the parameters
themselves, and their gradients go through autograd.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bert_engine.support.torch_private import backward_fills_every_grad, has_gradient_hooks


class Fp8Copy(NamedTuple):
    """A product's matrix in e4m3, rounded from bf16."""

    bytes: Tensor
    range: Tensor
    of: tuple[int, ...]  # the ids of the parameters that are stacked in its rows

    def bytes_of(self, parameter: Tensor) -> Tensor:
        return self.bytes.chunk(len(self.of))[self.of.index(id(parameter))]


class Loan(NamedTuple):
    copy: Tensor | None  # the parameter's current value in the compute type
    gradient: Tensor | None  # fp32, contiguous, of the parameter's shape: a backward op adds into it
    fp8: Fp8Copy | None = None


_NO_LOAN = Loan(None, None)
# Not thread-local, since autograd runs a GPU's backward on a thread of its own.
_loans: dict[int, Loan] = {}


@contextmanager
def lend(loans: Mapping[int, Loan]) -> Iterator[None]:
    """`loans` is keyed by `id(parameter)`; the caller keeps those parameters alive."""
    _loans.update(loans)
    try:
        yield
    finally:
        for key in loans:
            _loans.pop(key, None)


def are_active() -> bool:
    return bool(_loans)


def compute_weights(parameters: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Each parameter's lent copy in `dtype`, or else the parameter itself, whatever its type."""
    if not _loans:
        return parameters
    copies = [_loans.get(id(parameter), _NO_LOAN).copy for parameter in parameters]
    return [p if copy is None or copy.dtype != dtype else copy for p, copy in zip(parameters, copies, strict=True)]


def fp8_copies(parameters: Sequence[Tensor], parts: Sequence[int]) -> list[tuple[Tensor, Tensor] | None]:
    """For each count in `parts`, the bytes and the range of so many of `parameters`, where just these are lent."""
    ids = map(id, parameters)
    stacks = [tuple(islice(ids, count)) for count in parts]
    lent = (_loans.get(stack[0], _NO_LOAN).fp8 if stack else None for stack in stacks)
    return [copy[:2] if copy and copy.of == stack else None for copy, stack in zip(lent, stacks, strict=True)]


def gradient_destinations(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Where a backward op adds each parameter's gradient. For one that has a place, it gives autograd None.

    A gradient that a hook must see, or that `torch.autograd.grad` must return, goes through autograd.
    """
    if not _loans or not backward_fills_every_grad():
        return [None] * len(parameters)
    places = [_loans.get(id(parameter), _NO_LOAN).gradient for parameter in parameters]
    return [
        None if place is None or has_gradient_hooks(p) else place for p, place in zip(parameters, places, strict=True)
    ]


def destinations_of(parameters: Sequence[Any]) -> Callable[[], list[Tensor | None]] | None:
    """For an autograd function in C++, which asks at each backward."""
    return partial(gradient_destinations, parameters) if _loans else None


def compute_dtype(x: Tensor) -> torch.dtype:
    """Autocast's type where that is on, and otherwise that of `x`."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
