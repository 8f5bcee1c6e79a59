"""A linear layer fused with the softmax cross-entropy of its logits, which are never copied to fp32."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from engine.native import extension
from engine.ops import loans


class Score(NamedTuple):
    """Three fp32 numbers on the device."""

    loss: Tensor  # the mean over the labels that count; 0 where none does
    labelled: Tensor  # how many labels count
    correct: Tensor  # how many of those have the largest logit


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, ...]:
        cast_weight, cast_bias = (one.to(x.dtype) for one in loans.compute_weights((weight, bias), x.dtype))
        logits, of_rows, total = extension().cross_entropy_forward(x, cast_weight, cast_bias, labels, classes)
        ctx.save_for_backward(weight, bias, logits, x, cast_weight, labels, of_rows, total)
        ctx.classes = classes
        loss, labelled, correct = total.detach().unbind()
        ctx.mark_non_differentiable(labelled, correct)
        ctx.set_materialize_grads(False)
        return loss, labelled, correct

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        weight, bias, logits, x, cast_weight, labels, of_rows, total = ctx.saved_tensors
        sums, returned = loans.gradient_sums((weight, bias), ctx.needs_input_grad[1:3])
        # The gradient takes the logits' memory, so autograd must refuse a second backward.
        torch.autograd.graph.increment_version(logits)
        d_x = extension().cross_entropy_backward(
            d_loss, x, cast_weight, labels, logits, of_rows, total, ctx.classes, *sums
        )
        return d_x, *returned, None, None


def linear_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, classes: int) -> Score:
    """The cross-entropy of `linear(x, weight, bias)[:, :classes]`. A negative label ignores its row."""
    return Score(*_LinearCrossEntropy.apply(x.to(loans.compute_dtype(x)), weight, bias, labels.contiguous(), classes))
