"""Checks of what a caller passes to a layer, and the form in which C++ takes it."""

import numpy as np
import torch
from torch import Tensor

from bert_engine.layer.config import TransformerConfig

_INTEGERS = (int, torch.SymInt, np.integer, Tensor)


def check_batch(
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


def typed_input(config: TransformerConfig, x: Tensor, weight: Tensor) -> tuple[Tensor, torch.dtype]:
    """`x` in the type of the residual, and the type to compute in."""
    given, dtype, wide = x.dtype, weight.dtype, config.fp32_residual and config.pre_layer_norm
    if x.device != weight.device:
        raise ValueError(f"the input must be on {weight.device}, as the weights are; got {x.device}")
    kind = "cuda" if x.is_cuda else "cpu"  # `device.type` takes microseconds, and C++ refuses any other device
    if torch.is_autocast_enabled(kind) and given.is_floating_point:
        dtype = torch.get_autocast_dtype(kind)
    elif given != dtype and not (wide and given == torch.float32):
        also = ", or torch.float32" if wide and dtype != torch.float32 else ""
        raise TypeError(f"outside autocast the input must be {dtype}, as the weights are{also}; got {given}")
    residual = torch.float32 if wide else dtype
    return x if given == residual else x.to(residual), dtype


def _check_rotary(name: str, given: Tensor, config: TransformerConfig) -> None:
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} must be a tensor or None; got {type(given).__name__}")
    if config.rotary_theta is None:
        raise ValueError(f"{name} belong to a rotation, and this layer has no rotary_theta")


def token_positions(config: TransformerConfig, positions: Tensor, x: Tensor) -> Tensor:
    """One int32 for each token."""
    _check_rotary("positions", positions, config)
    if positions.is_floating_point() or positions.dtype == torch.bool:
        raise TypeError(f"positions must be integers; got {positions.dtype}")
    rows, shape = x.shape[:-1], positions.shape
    if shape != rows and shape != rows[-1:] and shape != (1, rows[-1]):
        needed = "[batch, seq] or [seq]" if x.dim() == 3 else "[tokens]"
        raise ValueError(f"positions must be {needed} for an input of {list(x.shape)}; got {list(shape)}")
    positions = positions.to(x.device, torch.int32)
    return (positions.expand(rows) if x.dim() == 3 else positions).flatten()


def rotary_frequencies(config: TransformerConfig, frequencies: Tensor) -> Tensor:
    _check_rotary("frequencies", frequencies, config)
    if frequencies.requires_grad:
        raise ValueError("the layer gives frequencies no gradient; pass a tensor that does not require one")
    return frequencies.float()
