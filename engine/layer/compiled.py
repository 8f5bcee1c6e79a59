"""The layer under torch.compile: `torch.library` ops around the same two C++ calls. They cost too much for eager."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from engine.layer.gradients import fuse_wanted, split_gradients
from engine.layer.handle import shared_layer
from engine.layer.packing import usable_offsets
from engine.native import extension


def _call(
    x: Tensor,
    parameters: list[Tensor],
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    key: Tensor | None,
    max_seqlen: int | None,
    causal: bool,
    bias_is_learned: bool,
) -> Any:
    if cu_seqlens is not None:
        cu_seqlens, max_seqlen = usable_offsets(cu_seqlens, max_seqlen, x)
    return extension().Call(x, parameters, bias, cu_seqlens, key, max_seqlen or 0, causal, bias_is_learned)


def _present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """An op's list has no gaps."""
    return [tensor for tensor in tensors if tensor is not None]


def _with_gaps(tensors: Iterable[Tensor], present: Iterable[object]) -> list[Tensor | None]:
    remaining = iter(tensors)
    return [next(remaining) if there else None for there in present]


# The tag is for the library attention, whose dropout comes from torch's generator.
@torch.library.custom_op("bert_engine::layer", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def layer(
    config: str,
    x: Tensor,
    parameters: list[Tensor],
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    key: Tensor | None,
    max_seqlen: int | None,
    causal: bool,
    bias_is_learned: bool,
    grad: bool,
) -> list[Tensor]:
    """The output and, with `grad`, what backward needs."""
    call = _call(x, parameters, bias, cu_seqlens, key, max_seqlen, causal, bias_is_learned)
    output, saved = extension().layer_forward(shared_layer(config), call, grad)
    return [output, *_present(saved)]


@layer.register_fake
def _(
    config: str,
    x: Tensor,
    parameters: list[Tensor],
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    key: Tensor | None,
    max_seqlen: int | None,
    causal: bool,
    bias_is_learned: bool,
    grad: bool,
) -> list[Tensor]:
    native, tokens = extension(), math.prod(x.shape[:-1])
    call = native.Call(x, parameters, bias, cu_seqlens, key, 0, causal, bias_is_learned)
    results = [x.new_empty(x.shape)]
    for slot in filter(None, native.saved_layout(shared_layer(config), call) if grad else ()):
        shape = [tokens if size == slot.TOKENS else size for size in slot.shape]
        results.append(x.new_empty(shape, dtype=slot.dtype, device="cpu" if slot.on_host else x.device))
    return results


@torch.library.custom_op("bert_engine::layer_backward", mutates_args=())
def layer_backward(
    config: str,
    x: Tensor,
    parameters: list[Tensor],
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    key: Tensor | None,
    max_seqlen: int | None,
    causal: bool,
    d_output: Tensor,
    results: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    """The `wanted` ones of the gradients of x, the bias and the twelve weights."""
    native, layer_id = extension(), shared_layer(config)
    call = _call(x, parameters, bias, cu_seqlens, key, max_seqlen, causal, wanted[1])
    saved = _with_gaps(results[1:], native.saved_layout(layer_id, call))
    d_x, d_bias, d_weights = native.layer_backward(layer_id, call, d_output, results[0], saved, wanted[0], wanted[2:])
    return _present([d_x, d_bias, *d_weights])


@layer_backward.register_fake
def _(
    config: str,
    x: Tensor,
    parameters: list[Tensor],
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    key: Tensor | None,
    max_seqlen: int | None,
    causal: bool,
    d_output: Tensor,
    results: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    if len(parameters) > len(wanted[2:]):
        parameters = [torch.cat(parameters[:3]), torch.cat(parameters[3:6]), *parameters[6:]]
    gradients = [x.new_empty(x.shape), None if bias is None else bias.new_empty(bias.shape)]
    gradients += [p.new_empty(p.shape, dtype=p.dtype if p.dtype == torch.float32 else x.dtype) for p in parameters]
    return _present(gradient for gradient, asked in zip(gradients, wanted, strict=True) if asked)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.config, x, parameters, bias, cu_seqlens, key, ctx.max_seqlen, ctx.causal, bias_is_learned, _ = inputs
    ctx.count = len(parameters)
    ctx.wanted = [x.requires_grad, bias_is_learned, *fuse_wanted([p.requires_grad for p in parameters])]
    ctx.save_for_backward(x, bias, cu_seqlens, key, *parameters, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_results: list[Tensor]) -> tuple[Any, ...]:
    x, bias, cu_seqlens, key, *rest = ctx.saved_tensors
    parameters, results = rest[: ctx.count], rest[ctx.count :]
    gradients = layer_backward(
        ctx.config, x, parameters, bias, cu_seqlens, key, ctx.max_seqlen, ctx.causal, d_results[0], results, ctx.wanted
    )
    d_x, d_bias, *d_weights = _with_gaps(gradients, ctx.wanted)
    return None, d_x, list(split_gradients(d_weights, ctx.count)), d_bias, *[None] * 6


layer.register_autograd(_differentiate, setup_context=_keep)
