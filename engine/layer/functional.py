"""The layer as a function of its weights, for our module and for models that keep their own parameters.

`parameters` are the twelve of `TransformerLayer`, in its order; or sixteen, which begin with the weights of Q, K and V
and then their biases.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from engine.layer import compiled, eager
from engine.layer.handle import LayerHandle
from engine.layer.masks import score_bias
from engine.layer.packing import usable_offsets
from engine.native import extension
from engine.ops.dropout import draw_key

_INTEGERS = (int, torch.SymInt, np.integer, Tensor)


def _prepare(
    handle: LayerHandle,
    weight: Tensor,
    x: Tensor,
    attention_mask: Tensor | None,
    causal: bool,
    cu_seqlens: Tensor | None,
    max_seqlen: int | None,
) -> tuple[Tensor, Tensor | None]:
    """The input in the type to compute in, and the mask as a bias."""
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor; got {type(x).__name__}")
    packed, hidden = cu_seqlens is not None, handle.config.hidden_size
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
    device = x.device
    if device != weight.device:
        raise ValueError(f"the input must be on {weight.device}, as the weights are; got {device}")
    if x.is_floating_point() and not x.is_meta and torch.is_autocast_enabled(kind := device.type):
        dtype = torch.get_autocast_dtype(kind)
        x = x if x.dtype == dtype else x.to(dtype)
    elif x.dtype != weight.dtype:
        raise TypeError(f"outside autocast the input must be {weight.dtype}, as the weights are; got {x.dtype}")
    return x, None if attention_mask is None else score_bias(attention_mask, x, handle.config.heads)


def _is_learned(bias: Tensor | None) -> bool:
    return bias is not None and bias.requires_grad and torch.is_grad_enabled()


def run_layer(
    handle: LayerHandle,
    parameters: Sequence[Tensor],
    x: Tensor,
    attention_mask: Tensor | None = None,
    *,
    training: bool,
    causal: bool = False,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """`key` is for a caller that has drawn those of several layers at once."""
    x, bias = _prepare(handle, parameters[0], x, attention_mask, causal, cu_seqlens, max_seqlen)
    if key is None and training and handle.has_dropout:
        key = draw_key(x.device, handle.dropout_seed)
    learned = _is_learned(bias)
    grad = torch.is_grad_enabled() and (x.requires_grad or learned or any(p.requires_grad for p in parameters))
    recompute = grad and handle.gradient_checkpointing

    if torch.compiler.is_compiling():
        inputs = (handle.text, x, list(parameters), bias, cu_seqlens, key, max_seqlen, causal, learned, grad)
        return checkpoint(_compiled_output, *inputs, use_reentrant=False) if recompute else _compiled_output(*inputs)

    if cu_seqlens is not None:
        cu_seqlens, max_seqlen = usable_offsets(cu_seqlens, max_seqlen, x)
    arguments = eager.Arguments(cu_seqlens, key, max_seqlen or 0, causal, learned)
    if not recompute:
        return eager.run(handle, parameters, x, bias, arguments, grad)
    # Our own dropout repeats from its key. Only the library attention's needs the generator put back.
    native = extension()
    draws = key is not None and native.attends_in_library(handle.id, native.Call(x, parameters, bias, *arguments))
    return checkpoint(
        eager.run, handle, parameters, x, bias, arguments, True, use_reentrant=False, preserve_rng_state=draws
    )


def _compiled_output(*inputs: object) -> Tensor:
    return compiled.layer(*inputs)[0]


def explain_layer(
    handle: LayerHandle,
    parameters: Sequence[Tensor],
    x: Tensor,
    attention_mask: Tensor | None = None,
    *,
    causal: bool = False,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> str:
    x, bias = _prepare(handle, parameters[0], x, attention_mask, causal, cu_seqlens, max_seqlen)
    if cu_seqlens is not None:
        cu_seqlens, max_seqlen = usable_offsets(cu_seqlens, max_seqlen, x)
    arguments = eager.Arguments(cu_seqlens, None, max_seqlen or 0, causal, _is_learned(bias))
    return extension().explain_layer(handle.id, extension().Call(x, parameters, bias, *arguments))
