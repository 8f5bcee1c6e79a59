"""The layer outside torch.compile: one call into C++, which records its own backward with autograd."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from engine.layer.gradients import FUSED_COUNT
from engine.layer.handle import LayerHandle
from engine.native import extension
from engine.ops import loans


class Arguments(NamedTuple):
    """Those of a call that take no gradient, in the order of the C++ `Call`."""

    cu_seqlens: Tensor | None
    dropout_key: Tensor | None
    max_seqlen: int
    causal: bool
    bias_is_learned: bool


def _destinations(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Where Q, K and V are apart, their one gradient goes through autograd."""
    places = loans.gradient_destinations(parameters)
    return places if len(places) == FUSED_COUNT else [None, None, *places[6:]]


def run(
    handle: LayerHandle, parameters: Sequence[Tensor], x: Tensor, bias: Tensor | None, arguments: Arguments, grad: bool
) -> Tensor:
    # A tracer or a tangent sees nothing of a bare call into C++, and would give a wrong result without a word.
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record bert-engine's layer; export a model on its original layers")
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in (x, *parameters)):
        raise NotImplementedError("bert-engine's layer has no derivative in forward mode")
    native = extension()
    call = native.Call(x, loans.compute_weights(parameters, x.dtype), bias, *arguments)
    if not grad and forward_ad._current_level < 0:
        return native.layer_forward(handle.id, call, False)[0]
    return native.layer(handle.id, call, parameters, partial(_destinations, parameters) if loans.are_active() else None)
