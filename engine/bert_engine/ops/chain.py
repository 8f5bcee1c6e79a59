"""Runs a chain of linear, activation and linear under autograd, autocast and an Engine's parameter buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bert_engine.native import extension
from bert_engine.ops import amp
from bert_engine.ops import chain_calls as calls
from bert_engine.ops.chain_calls import ChainInputs

_NO_COPIES = (None,) * 4


def require_tensors(**arguments: object) -> None:
    """A chain reads None as a part that it lacks, so only a bias may reach it as None."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor) and (value is not None or not name.startswith("bias")):
            needed = "a tensor or None" if name.startswith("bias") else "a tensor"
            raise TypeError(f"{name} must be {needed}; got {type(value).__name__}")


def _autocast_type(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def in_compute_type(tensors: Sequence[Any]) -> Sequence[Any]:
    """Under autocast, casts what `F.linear` would: every floating-point tensor but a float64 one."""
    dtype = _autocast_type(tensors[0])
    if dtype is None:
        return tensors
    return [t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


def run(inputs: ChainInputs, activation: str | None) -> Tensor:
    if torch.compiler.is_compiling():
        return _run_traced(inputs, activation)
    dtype = _autocast_type(inputs.x)
    if not amp.are_active():
        return extension().chain(inputs, activation, dtype, _NO_COPIES, None)
    parameters: Any = inputs[2:]
    copies = _NO_COPIES if dtype is None else amp.compute_weights(parameters, dtype)
    return extension().chain(inputs, activation, dtype, copies, amp.destinations_of(parameters))


def _run_traced(inputs: ChainInputs, activation: str | None) -> Tensor:
    before_activation = activation is not None and inputs.first_weight is not None
    wanted = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs[:4])
    keep = calls.KEEP_FASTEST if before_activation and wanted else calls.KEEP_NOTHING
    return calls.forward(in_compute_type(inputs), activation, keep)[0]
