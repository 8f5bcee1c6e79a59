"""The layer outside torch.compile: one call into C++, which records its own backward with autograd."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bert_engine.layer.handle import LayerHandle
from bert_engine.native import extension
from bert_engine.ops import amp
from bert_engine.support.torch_private import in_forward_mode

_handover: ContextVar[Any] = ContextVar("handover", default=None)


@contextmanager
def back_to_back() -> Iterator[None]:
    """A promise that no layer's output is edited before the next layer reads it. In FP8 that saves a pass."""
    token = _handover.set(extension().Handover())
    try:
        yield
    finally:
        _handover.reset(token)


def run(
    handle: LayerHandle,
    grad: bool,
    x: Tensor,
    parameters: list[Tensor],
    parts: list[int],
    dtype: torch.dtype,
    *rest: Any,
    rows: Tensor | None = None,
) -> Tensor:
    """The arguments from `x` on are a `Call`, spread out so that `torch.utils.checkpoint` sees its tensors."""
    # A tracer or a tangent sees nothing of a bare call into C++, and would give a wrong result without a word.
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record bert-engine's layer; export a model on its original layers")
    forward_mode = in_forward_mode()
    if forward_mode and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in (x, *parameters)):
        raise NotImplementedError("bert-engine's layer has no derivative in forward mode")
    native = extension()
    call = native.Call(x, amp.compute_weights(parameters, dtype), parts, dtype, *rest)
    if call.fp8:
        call.handover = _handover.get()
        if dtype == torch.bfloat16 and amp.are_active():
            call.fp8_copies = amp.fp8_copies(parameters, parts)
    if rows is not None:
        call.rows = (rows.long() if rows.dtype == torch.int32 else rows).contiguous()  # A mask must be refused.
    if not grad and not forward_mode:
        return native.layer_forward(handle.id, call, False)[0]
    return native.layer(handle.id, call, parameters, amp.destinations_of(parameters, amp.layer_destinations))
