"""The layer as a function of its weights, for our module and for models that keep their own parameters."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from engine.layer import compiled, eager
from engine.layer.call import Call
from engine.layer.handle import LayerHandle
from engine.layer.masks import score_bias
from engine.layer.packing import with_usable_offsets
from engine.layer.parameters import Weights, flattened
from engine.native import extension
from engine.ops.dropout import draw_key

_INTEGERS = (int, torch.SymInt, np.integer, Tensor)


def _check_batch(
    hidden: int, x: Tensor, attention_mask: Tensor | None, causal: bool, cu_seqlens: Tensor | None, max_seqlen: object
) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor; got {type(x).__name__}")
    packed = cu_seqlens is not None
    if x.dim() != (2 if packed else 3) or x.shape[-1] != hidden:
        needed = f"[tokens, {hidden}] with cu_seqlens" if packed else f"[batch, seq, {hidden}]"
        raise ValueError(f"the input must be {needed} (hidden_size is {hidden}); got {list(x.shape)}")
    if packed and not isinstance(cu_seqlens, Tensor):
        raise TypeError(f"cu_seqlens must be a tensor; got {type(cu_seqlens).__name__}")
    if packed and attention_mask is not None:
        raise ValueError("a packed batch takes no attention_mask: cu_seqlens says which keys a query sees")
    if not packed and max_seqlen is not None:
        raise ValueError("max_seqlen belongs to a packed batch; pass cu_seqlens with it")
    if max_seqlen is not None and not isinstance(max_seqlen, _INTEGERS):
        raise TypeError(f"max_seqlen must be an integer; got {max_seqlen!r}")
    if not isinstance(causal, int):
        raise TypeError(f"causal must be True or False; got {type(causal).__name__}")


def _in_compute_type(x: Tensor, weight: Tensor) -> Tensor:
    device = x.device
    if device != weight.device:
        raise ValueError(f"the input must be on {weight.device}, as the weights are; got {device}")
    if x.is_floating_point() and not x.is_meta and torch.is_autocast_enabled(kind := device.type):
        dtype = torch.get_autocast_dtype(kind)
        x = x if x.dtype == dtype else x.to(dtype)
    elif x.dtype != weight.dtype:
        raise TypeError(f"outside autocast the input must be {weight.dtype}, as the weights are; got {x.dtype}")
    return x


def call_of(
    handle: LayerHandle,
    parameters: Weights,
    x: Tensor,
    attention_mask: Tensor | None = None,
    training: bool = False,
    *,
    causal: bool = False,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    key: Tensor | None = None,
) -> Call:
    config = handle.config
    _check_batch(config.hidden_size, x, attention_mask, causal, cu_seqlens, max_seqlen)
    tensors, parts = flattened(parameters)
    x = _in_compute_type(x, tensors[0])
    bias = None if attention_mask is None else score_bias(attention_mask, x, config.heads)
    if key is None and training and handle.has_dropout:
        key = draw_key(x.device, handle.dropout_seed)
    learned = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    return Call(x, tensors, parts, bias, cu_seqlens, key, max_seqlen, causal, learned)


def run_layer(
    handle: LayerHandle,
    parameters: Weights,
    x: Tensor,
    attention_mask: Tensor | None = None,
    *,
    training: bool,
    **arguments: Any,
) -> Tensor:
    """`arguments` are those of `TransformerLayer.forward`, and a dropout `key` that was drawn ahead."""
    call = call_of(handle, parameters, x, attention_mask, training, **arguments)
    grad = torch.is_grad_enabled() and (
        call.x.requires_grad or call.bias_is_learned or any(p.requires_grad for p in call.parameters)
    )
    recompute = grad and handle.gradient_checkpointing

    if torch.compiler.is_compiling():
        inputs = (handle.text, grad, *call)
        return checkpoint(_compiled_output, *inputs, use_reentrant=False) if recompute else _compiled_output(*inputs)

    call = with_usable_offsets(call)
    if not recompute:
        return eager.run(handle, grad, *call)
    # Our own dropout repeats from its key. Only the library attention's needs the generator put back.
    native = extension()
    draws = call.dropout_key is not None and native.attends_in_library(handle.id, native.Call(*call))
    return checkpoint(eager.run, handle, True, *call, use_reentrant=False, preserve_rng_state=draws)


def _compiled_output(*inputs: object) -> Tensor:
    return compiled.layer(*inputs)[0]


def explain_layer(
    handle: LayerHandle, parameters: Weights, x: Tensor, attention_mask: Tensor | None = None, **arguments: Any
) -> str:
    call = with_usable_offsets(call_of(handle, parameters, x, attention_mask, **arguments))
    return extension().explain_layer(handle.id, extension().Call(*call))
