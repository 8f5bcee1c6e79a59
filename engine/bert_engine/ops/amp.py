"""Mixed precision: the fused ops read an Engine's half-precision weights, and add into its fp32 gradients.

These buffers are in use only while the Engine runs a forward or a backward. At any other time the ops read the
parameters themselves, and their gradients go through autograd.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    rows: list[int]  # of each

    def bytes_of(self, parameter: Tensor) -> Tensor:
        return self.bytes.split(self.rows)[self.of.index(id(parameter))]


class ParameterBuffers(NamedTuple):
    copy: Tensor | None  # the parameter's current value in the compute type
    gradient: Tensor | None  # fp32, contiguous, of the parameter's shape: a backward op adds into it
    fp8: Fp8Copy | None = None


# What a gradient buffer rests at. The optimizer tells an unused parameter by it: see csrc/kernels/optimizer.h.
NO_GRADIENT = -0.0
_NO_BUFFERS = ParameterBuffers(None, None)
# Not thread-local, since autograd runs a GPU's backward on a thread of its own.
_active: dict[int, ParameterBuffers] = {}
_stale: dict[int, Tensor] = {}  # gradient buffers that still hold an earlier step's values


@contextmanager
def use_buffers(buffers: Mapping[int, ParameterBuffers]) -> Iterator[None]:
    """`buffers` is keyed by `id(parameter)`; the caller keeps those parameters alive."""
    _active.update(buffers)
    try:
        yield
    finally:
        for key in buffers:
            _active.pop(key, None)


@contextmanager
def overwriting(gradients: Mapping[int, Tensor]) -> Iterator[None]:
    """Goes around a backward whose buffers, by `id(parameter)`, were not cleared. Only our ops may reach those.

    A fused layer that is the first to reach one overwrites it. Any other op clears it before it adds.
    """
    _stale.update(gradients)
    try:
        yield
        if not _stale.keys().isdisjoint(gradients):  # It is too late to clear one, whose sum may be on its way.
            raise RuntimeError("a backward has not reached a parameter whose gradient it had to overwrite")
    finally:
        for key in gradients:
            _stale.pop(key, None)


def _clear_stale(keys: Iterable[int]) -> None:
    for key in keys if _stale else ():
        if key in _stale:
            _stale.pop(key).fill_(NO_GRADIENT)


def are_active() -> bool:
    return bool(_active)


def compute_weights(parameters: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Returns each parameter's copy in `dtype`, or else the parameter itself, whatever its type."""
    if not _active:
        return parameters
    copies = [_active.get(id(parameter), _NO_BUFFERS).copy for parameter in parameters]
    return [p if copy is None or copy.dtype != dtype else copy for p, copy in zip(parameters, copies, strict=True)]


def fp8_copies(parameters: Sequence[Tensor], parts: Sequence[int]) -> list[tuple[Tensor, Tensor] | None]:
    """Returns the FP8 bytes and range of each run of `parts` parameters, or None where the run has no copy."""
    ids = map(id, parameters)
    stacks = [tuple(islice(ids, count)) for count in parts]
    found = (_active.get(stack[0], _NO_BUFFERS).fp8 if stack else None for stack in stacks)
    return [copy[:2] if copy and copy.of == stack else None for copy, stack in zip(found, stacks, strict=True)]


def gradient_destinations(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Returns the buffer into which a backward op adds each parameter's gradient, in place of returning it.

    A gradient that a hook must see, or that `torch.autograd.grad` must return, goes through autograd.
    """
    _clear_stale(map(id, parameters))
    return _buffers_of(parameters)


def layer_destinations(parameters: Sequence[Tensor]) -> tuple[list[Tensor | None], list[bool]]:
    """Returns `gradient_destinations` for a layer, and which of them it overwrites."""
    places = _buffers_of(parameters)
    if not _stale:
        return places, []
    overwrites = [
        place is not None and p.requires_grad and _stale.pop(id(p), None) is not None
        for p, place in zip(parameters, places, strict=True)
    ]
    _clear_stale(map(id, parameters))
    return places, overwrites


def _buffers_of(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    if not _active or not backward_fills_every_grad():
        return [None] * len(parameters)
    places = [_active.get(id(parameter), _NO_BUFFERS).gradient for parameter in parameters]
    return [
        None if place is None or has_gradient_hooks(p) else place for p, place in zip(parameters, places, strict=True)
    ]


def destinations_of(parameters: Sequence[Any], find: Callable[..., Any] = gradient_destinations) -> Any:
    """Binds `find` for an autograd function in C++, which calls it at each backward. Returns None outside an Engine."""
    return partial(find, parameters) if _active else None


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns autocast's type where that is on, and otherwise that of `x`."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
