"""The layer under torch.compile: `torch.library` ops around the same two C++ calls. They cost too much for eager."""

import math
from typing import Any

import torch
from torch import Tensor

from bert_engine.layer.call import SCHEMA, Call
from bert_engine.layer.handle import shared_layer
from bert_engine.layer.packing import with_usable_offsets
from bert_engine.native import extension
from bert_engine.ops.lists import with_gaps, without_gaps

_TENSORS = ("x", "bias", "cu_seqlens", "positions", "frequencies", "dropout_key")


def _call(call: Call) -> Any:
    return extension().Call(*with_usable_offsets(call))


# The tag is for the library attention, whose dropout comes from torch's generator.
@torch.library.custom_op(
    "bert_engine::layer",
    mutates_args=(),
    schema=f"(str config, bool grad, {SCHEMA}) -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def layer(config: str, grad: bool, *call: Any) -> list[Tensor]:
    """The output and, with `grad`, what backward needs."""
    output, saved = extension().layer_forward(shared_layer(config), _call(Call(*call)), grad)
    return [output, *without_gaps(saved)]


@layer.register_fake
def _(config: str, grad: bool, *arguments: Any) -> list[Tensor]:
    native, call = extension(), Call(*arguments)._replace(max_seqlen=None)
    x, tokens = call.x, math.prod(call.x.shape[:-1])
    results = [x.new_empty(x.shape)]
    for slot in filter(None, native.saved_layout(shared_layer(config), native.Call(*call)) if grad else ()):
        padded = (tokens + slot.TOKEN_MULTIPLE - 1) // slot.TOKEN_MULTIPLE * slot.TOKEN_MULTIPLE
        shape = [{slot.TOKENS: tokens, slot.PADDED_TOKENS: padded}.get(size, size) for size in slot.shape]
        results.append(x.new_empty(shape, dtype=slot.dtype, device="cpu" if slot.on_host else x.device))
    return results


@torch.library.custom_op(
    "bert_engine::layer_backward",
    mutates_args=(),
    schema=f"(str config, Tensor d_output, Tensor[] results, bool[] wanted, {SCHEMA}) -> Tensor[]",
)
def layer_backward(
    config: str, d_output: Tensor, results: list[Tensor], wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    """The `wanted` ones of the gradients of x, the bias and the parameters."""
    native, layer_id, call = extension(), shared_layer(config), _call(Call(*arguments))
    saved = with_gaps(results[1:], native.saved_layout(layer_id, call))
    d_x, d_bias, d_weights = native.layer_backward(layer_id, call, d_output, results[0], saved, wanted[0], wanted[2:])
    return without_gaps([d_x, d_bias, *d_weights])


@layer_backward.register_fake
def _(config: str, d_output: Tensor, results: list[Tensor], wanted: list[bool], *arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    gradients = [None if tensor is None else tensor.new_empty(tensor.shape) for tensor in (call.x, call.bias)]
    gradients += [
        p.new_empty(p.shape, dtype=p.dtype if p.dtype == torch.float32 else call.dtype) for p in call.parameters
    ]
    return without_gaps(gradient for gradient, asked in zip(gradients, wanted, strict=True) if asked)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.config, call = inputs[0], Call(*inputs[2:])
    ctx.wanted = [call.x.requires_grad, call.bias_is_learned, *(p.requires_grad for p in call.parameters)]
    ctx.save_for_backward(*(getattr(call, name) for name in _TENSORS), *call.parameters, *output)
    ctx.call = call._replace(parameters=[], **dict.fromkeys(_TENSORS))  # type: ignore[arg-type]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_results: list[Tensor]) -> tuple[Any, ...]:
    saved, count = list(ctx.saved_tensors), len(ctx.wanted) - 2
    tensors = {name: saved.pop(0) for name in _TENSORS}
    call = ctx.call._replace(parameters=saved[:count], **tensors)
    gradients = layer_backward(ctx.config, d_results[0], saved[count:], ctx.wanted, *call)
    d_x, d_bias, *d_parameters = with_gaps(gradients, ctx.wanted)
    by_name = {"x": d_x, "bias": d_bias, "parameters": d_parameters}
    return None, None, *map(by_name.get, Call._fields)


layer.register_autograd(_differentiate, setup_context=_keep)
