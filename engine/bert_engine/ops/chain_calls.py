"""The two C++ calls behind every dense op, and the `torch.library` ops that stand for them under `torch.compile`.

Each op is a part of one chain: linear, activation, linear. csrc/ops/chain.h lists the parts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bert_engine.native import extension
from bert_engine.ops.lists import with_gaps, without_gaps

Tensors = Sequence[Tensor | None]

# ops::Keep: what forward keeps of an activation that follows the first linear op.
KEEP_NOTHING, KEEP_PRE_ACTIVATION, KEEP_FASTEST = range(3)


class ChainInputs(NamedTuple):
    x: Tensor
    up: Tensor | None = None  # what a gate on `x` multiplies, where there is no first linear op
    first_weight: Tensor | None = None
    first_bias: Tensor | None = None
    second_weight: Tensor | None = None
    second_bias: Tensor | None = None


def forward(inputs: Tensors, activation: str | None, keep: int) -> Sequence[Any]:
    """The output, what the activation kept, and the second linear op's input. Not differentiable in eager mode."""
    if torch.compiler.is_compiling():
        return with_gaps(_forward_op(*inputs, activation, keep), _results_made(inputs, keep))
    return extension().chain_forward(inputs, activation, keep)


def backward(
    d_output: Tensor, saved: Tensors, activation: str | None, keep: int, wanted: Sequence[bool]
) -> Sequence[Any]:
    """A gradient or None for each input. `saved` holds the inputs, and then forward's other two results."""
    if torch.compiler.is_compiling():
        return _compiled_backward(d_output, saved, activation, keep, wanted)
    return extension().chain_backward(d_output, saved, activation, keep, wanted)


def _results_made(inputs: Tensors, keep: int) -> list[bool]:
    _, _, first_weight, _, second_weight, _ = inputs
    return [True, keep != KEEP_NOTHING, first_weight is not None and second_weight is not None]


@torch.library.custom_op("bert_engine::chain_forward", mutates_args=())
def _forward_op(
    x: Tensor,
    up: Tensor | None,
    first_weight: Tensor | None,
    first_bias: Tensor | None,
    second_weight: Tensor | None,
    second_bias: Tensor | None,
    activation: str | None,
    keep: int,
) -> list[Tensor]:
    inputs = (x, up, first_weight, first_bias, second_weight, second_bias)
    return without_gaps(extension().chain_forward(inputs, activation, keep))


@torch.library.custom_op("bert_engine::chain_backward", mutates_args=())
def _backward_op(
    d_output: Tensor, saved: Sequence[Tensor | None], activation: str | None, keep: int, wanted: Sequence[bool]
) -> list[Tensor]:
    return without_gaps(extension().chain_backward(d_output, saved, activation, keep, wanted))


@_forward_op.register_fake
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    *inputs, activation, keep = arguments
    x, _, first_weight, _, second_weight, _ = inputs
    kept = x.shape[-1] if first_weight is None else first_weight.shape[0]
    activated = kept // 2 if activation is not None and extension().is_gated(activation) else kept
    widths = [activated if second_weight is None else second_weight.shape[0], kept, activated]
    made = _results_made(inputs, keep)
    return [x.new_empty(*x.shape[:-1], width) for width, there in zip(widths, made, strict=True) if there]


@_backward_op.register_fake
def _backward_shapes(
    d_output: Tensor, saved: Sequence[Any], activation: str | None, keep: int, wanted: Sequence[bool]
) -> list[Tensor]:
    _, _, first_weight, _, second_weight, *_ = saved
    rows = (*d_output.shape[:-1], (second_weight if first_weight is None else first_weight).shape[1])
    first, second = (() if weight is None else weight.shape for weight in (first_weight, second_weight))
    shapes = [rows, rows, first, first[:1], second, second[:1]]
    return [d_output.new_empty(shape) for shape, there in zip(shapes, wanted, strict=True) if there]


def _compiled_backward(
    d_output: Tensor, saved: Tensors, activation: str | None, keep: int, wanted: Sequence[bool]
) -> list[Tensor | None]:
    return with_gaps(_backward_op(d_output, list(saved), activation, keep, list(wanted)), wanted)


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    *tensors, ctx.activation, ctx.keep = inputs
    ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
    _, kept, activated = with_gaps(output, _results_made(tensors, ctx.keep))
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*tensors, kept, activated)


def _differentiate(ctx: Any, d_results: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    return *_compiled_backward(d_results[0], ctx.saved_tensors, ctx.activation, ctx.keep, ctx.wanted), None, None


_forward_op.register_autograd(_differentiate, setup_context=_save)
