"""Packed batches: the tokens of all sequences in one matrix, with `cu_seqlens` to say where each begins."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bert_engine.layer.call import Call
from bert_engine.layer.checked import CheckedOnce
from bert_engine.layer.masks import keys_to_keep
from bert_engine.native import extension
from bert_engine.ops.amp import compute_dtype


class Packing(NamedTuple):
    cu_seqlens: Tensor  # [batch + 1], int32
    max_seqlen: int
    positions: Tensor  # [tokens]: where each lay in the flattened [batch, seq]
    shape: tuple[int, int]  # batch, seq


class _Extent(NamedTuple):
    tokens: int
    longest: int


def _measure(cu_seqlens: Tensor) -> _Extent:
    offsets = cu_seqlens.tolist()
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    if offsets[0] != 0 or min(lengths, default=0) < 0:
        raise ValueError(f"cu_seqlens must start at 0 and never fall; got {offsets!s:.200}")
    return _Extent(offsets[-1], max(lengths, default=0))


_extents = CheckedOnce(_measure, steers_results=True)
_trusted = WeakIdKeyDictionary()


def trust(cu_seqlens: Tensor) -> Tensor:
    """Marks an int32 tensor whose maker vouches for whatever values it will hold, so that no layer checks it."""
    _trusted[cu_seqlens] = True
    return cu_seqlens


def _usable_offsets(cu_seqlens: Tensor, max_seqlen: int | None, x: Tensor) -> tuple[Tensor, int]:
    """`cu_seqlens` and `max_seqlen` as the kernels take them, once they are known to fit the rows of `x`."""
    tokens = x.shape[0]
    if cu_seqlens in _trusted:
        return cu_seqlens, tokens if max_seqlen is None else max_seqlen
    if cu_seqlens.dim() != 1 or not len(cu_seqlens) or cu_seqlens.dtype not in (torch.int32, torch.int64):
        got = f"{list(cu_seqlens.shape)} of {cu_seqlens.dtype}"
        raise ValueError(f"cu_seqlens must be [sequences + 1] of torch.int32 or torch.int64; got {got}")
    extent = _extents.facts(cu_seqlens)
    if extent is None:
        clamped = cu_seqlens.clamp(0, tokens).cummax(0).values
        return clamped.int(), tokens if max_seqlen is None else max_seqlen
    if extent.tokens != tokens:
        raise ValueError(f"cu_seqlens must end at the number of tokens, {tokens}; got {extent.tokens}")
    if max_seqlen is not None and max_seqlen < extent.longest:
        raise ValueError(f"max_seqlen must be at least the longest sequence, {extent.longest}; got {max_seqlen}")
    return cu_seqlens.to(x.device, torch.int32), extent.longest if max_seqlen is None else int(max_seqlen)


def with_usable_offsets(call: Call) -> Call:
    if call.cu_seqlens is None:
        return call
    cu_seqlens, max_seqlen = _usable_offsets(call.cu_seqlens, call.max_seqlen, call.x)
    if cu_seqlens is call.cu_seqlens and max_seqlen is call.max_seqlen:
        return call
    return call._replace(cu_seqlens=cu_seqlens, max_seqlen=max_seqlen)


def packing_of(kept: np.ndarray, device: torch.device) -> Packing:
    """For bools of [batch, seq]. On the host this takes less time than the launches that it would on a GPU."""
    lengths = kept.sum(1)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    with torch.inference_mode(False):  # so that an edit shows, and the offsets need no check without one
        cu_seqlens = torch.from_numpy(offsets).to(device, non_blocking=True)
    positions = torch.from_numpy(np.flatnonzero(kept)).to(device, non_blocking=True)
    longest = int(lengths.max(initial=0))
    _extents.remember(cu_seqlens, _Extent(int(offsets[-1]), longest))
    return Packing(cu_seqlens, longest, positions, (kept.shape[0], kept.shape[1]))


def _kept_rows(x: Tensor, packing: Packing) -> Tensor:
    return x.flatten(0, 1).index_select(0, packing.positions)


def packed_states(x: Tensor, packing: Packing, dtype: torch.dtype | None = None) -> Tensor:
    """`pack`'s rows of hidden states, in `dtype` or the type that a layer computes in. Eager, it is one launch."""
    dtype = dtype or compute_dtype(x)
    if torch.compiler.is_compiling():
        return _kept_rows(x, packing).to(dtype)
    return extension().packed_rows(x, packing.positions, dtype)


def padded_states(packed: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
    """`unpack`, likewise."""
    if torch.compiler.is_compiling():
        return unpack(packed.to(dtype), packing)
    return extension().padded_rows(packed, packing.positions, *packing.shape, dtype)


def pack(x: Tensor, keep: Tensor) -> tuple[Tensor, Packing]:
    """The rows of `x`, [batch, seq, ...], where `keep`, [batch, seq], is non-zero. It waits for a `keep` on a GPU."""
    if not isinstance(x, Tensor) or not isinstance(keep, Tensor):
        raise TypeError(f"pack takes two tensors; got {type(x).__name__} and {type(keep).__name__}")
    if x.dim() < 2 or keep.shape != x.shape[:2]:
        raise ValueError(f"keep must be [batch, seq] for an x of {list(x.shape)}; got {list(keep.shape)}")
    if torch.compiler.is_compiling():
        kept = keys_to_keep(keep).to(x.device)
        cu_seqlens = F.pad(kept.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
        packing = Packing(cu_seqlens, x.shape[1], kept.flatten().nonzero()[:, 0], (x.shape[0], x.shape[1]))
    elif x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("pack cannot be captured in a CUDA graph, since its result's shape depends on keep")
    else:
        packing = packing_of(keys_to_keep(keep.cpu()).numpy(), x.device)
    return _kept_rows(x, packing), packing


def unpack(packed: Tensor, packing: Packing) -> Tensor:
    """[batch, seq, ...] again, with zeros in the rows that `pack` dropped."""
    if packed.dim() == 0 or packed.shape[0] != packing.positions.shape[0]:
        raise ValueError(f"this packing has {len(packing.positions)} tokens; got a tensor of {list(packed.shape)}")
    batch, seq = packing.shape
    rows = packed.new_zeros((batch * seq, *packed.shape[1:]))
    return rows.index_copy_(0, packing.positions, packed).unflatten(0, (batch, seq))
