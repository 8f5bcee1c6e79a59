"""The layer's norm kernel on its own, for embeddings and heads."""

from typing import Any

import torch
from torch import Tensor

from engine.native import extension
from engine.ops.first_order import first_order_only
from engine.ops.loans import gradient_sums


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        output, statistics = extension().norm_forward(x, weight, bias, eps)
        ctx.save_for_backward(x, statistics, weight, bias)
        ctx.parameters = (weight, bias)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, statistics, weight, bias = ctx.saved_tensors
        into, own = gradient_sums(ctx.parameters, ctx.needs_input_grad[1:3])
        d_x = extension().norm_backward(d_output, x, statistics, weight, bias, *into)
        return *first_order_only([d_x, *own], [d_output, x, weight]), None


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Over the last dimension, in the type of `x`, with fp32 statistics. The parameters may be fp32."""
    return _LayerNorm.apply(x, weight, bias, eps)
