"""The layer outside torch.compile: one call into C++ for forward, and one for backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.layer.gradients import FUSED_COUNT, fuse_wanted, split_gradients
from engine.layer.handle import LayerHandle
from engine.native import extension
from engine.ops.first_order import first_order_only
from engine.ops.loans import compute_weights, gradient_destinations


class Arguments(NamedTuple):
    """Those of a call that take no gradient, in the order of the C++ `Call`."""

    cu_seqlens: Tensor | None
    dropout_key: Tensor | None
    max_seqlen: int
    causal: bool
    bias_is_learned: bool


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, handle: LayerHandle, arguments: Arguments, x: Tensor, bias: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        native, weights = extension(), compute_weights(parameters, x.dtype)
        output, saved = native.layer_forward(handle.id, native.Call(x, weights, bias, *arguments), True)
        inverts_output = handle.config.normalize_invertible and not handle.config.pre_layer_norm
        ctx.save_for_backward(x, bias, *arguments[:2], output if inverts_output else None, *weights, *saved)
        ctx.handle, ctx.settings, ctx.parameters = handle, arguments[2:], parameters
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        native, count = extension(), len(ctx.parameters)
        x, bias, cu_seqlens, key, output, *rest = ctx.saved_tensors
        weights, saved = rest[:count], rest[count:]
        _, _, input_wanted, _, *wanted = ctx.needs_input_grad
        destinations = gradient_destinations(ctx.parameters)
        if count != FUSED_COUNT:
            destinations = [None, None, *destinations[6:]]
        call = native.Call(x, weights, bias, cu_seqlens, key, *ctx.settings)
        d_x, d_bias, d_weights = native.layer_backward(
            ctx.handle.id, call, d_output, output, saved, input_wanted, fuse_wanted(wanted), destinations
        )
        gradients = [d_x, d_bias, *split_gradients(d_weights, count)]
        return None, None, *first_order_only(gradients, [d_output, x, bias, *ctx.parameters])


def run(
    handle: LayerHandle, parameters: Sequence[Tensor], x: Tensor, bias: Tensor | None, arguments: Arguments, grad: bool
) -> Tensor:
    if grad:
        return _Layer.apply(handle, arguments, x, bias, *parameters)
    native = extension()
    call = native.Call(x, compute_weights(parameters, x.dtype), bias, *arguments)
    return native.layer_forward(handle.id, call, False)[0]
