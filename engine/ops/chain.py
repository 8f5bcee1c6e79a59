"""Runs a chain of linear, activation and linear under autograd, autocast and an Engine's loans."""

from typing import Any

import torch
from torch import Tensor

from engine.native import extension
from engine.ops import chain_calls as calls
from engine.ops.chain_calls import Inputs, Tensors
from engine.ops.first_order import first_order_only
from engine.ops.loans import compute_weights, gradient_destinations


def require_tensors(**arguments: object) -> None:
    """A chain reads None as a part that it lacks, so only a bias may reach it as None."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor) and (value is not None or not name.startswith("bias")):
            needed = "a tensor or None" if name.startswith("bias") else "a tensor"
            raise TypeError(f"{name} must be {needed}; got {type(value).__name__}")


def run(inputs: Inputs, activation: str | None) -> Tensor:
    if not torch.is_grad_enabled():
        return calls.forward(in_compute_type(inputs), activation, calls.KEEP_NOTHING)[0]
    if not torch.compiler.is_compiling():
        return _Chain.apply(*inputs, activation)
    wanted = [tensor is not None and tensor.requires_grad for tensor in inputs]
    return calls.forward(in_compute_type(inputs), activation, calls.keep_for(inputs, activation, wanted))[0]


def in_compute_type(tensors: Any) -> Tensors:
    """Under autocast, casts what `F.linear` would: every floating-point tensor but a float64 one."""
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    if not torch.compiler.is_compiling():
        tensors = compute_weights(tensors, dtype)
    return [t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


class _Chain(torch.autograd.Function):
    """Casts inside, so that the GEMM itself gives an fp32 parameter its fp32 gradient."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs, activation, wanted = arguments[:-1], arguments[-1], ctx.needs_input_grad[:-1]
        keep = calls.keep_for(inputs, activation, wanted)
        operands = in_compute_type(inputs)
        output, kept, activated = extension().chain_forward(operands, activation, keep)
        ctx.save_for_backward(*calls.needed_by_backward(operands, kept, activated, wanted))
        # A loan is found by its parameter's id. Only leaves are held, since holding more would keep them alive.
        ctx.parameters = [p if p is not None and p.is_leaf else None for p in inputs[2:]]
        ctx.call = activation, keep, wanted
        ctx.was_cast = operands is not inputs and any(p is not None and p.dtype == torch.float32 for p in inputs[2:])
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:  # type: ignore[override]
        saved, destinations = ctx.saved_tensors, [None, None, *gradient_destinations(ctx.parameters)]
        gradients = extension().chain_backward(d_output, saved, *ctx.call, destinations, ctx.was_cast)
        if torch.is_grad_enabled():
            unsaved = torch.empty(0, requires_grad=True)  # stands for the inputs that forward did not keep
            gradients = first_order_only(gradients, [d_output, unsaved, *saved])
        return *gradients, None
