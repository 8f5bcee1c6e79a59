"""From the tokens of a packed batch to its sequences. Nothing here waits for the GPU, and all of it repeats."""

import torch
from torch import Tensor

from bert_engine.ops.embedding import embedding_sum


def sequence_of_tokens(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """The index of each token's sequence."""
    places = torch.arange(tokens, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens[1:], places, right=True)


def rows_of(x: Tensor, places: Tensor) -> Tensor:
    """`x[places]`, whose own backward takes a dozen kernels to be deterministic."""
    return embedding_sum([x], [places], x.dtype)


def first_places(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Where each sequence begins. An empty one gets another's token."""
    return cu_seqlens[:-1].clamp(max=tokens - 1).long()


def last_places(cu_seqlens: Tensor, ids: Tensor, pad_token_id: int | None) -> Tensor:
    """Returns where transformers pools a decoder: at a sequence's last token but for padding, or else its first."""
    first, last = first_places(cu_seqlens, len(ids)), (cu_seqlens[1:].long() - 1).clamp(min=0)
    if pad_token_id is None:
        return last
    real_so_far = (ids != pad_token_id).cumsum(0)
    return torch.maximum(first, torch.searchsorted(real_so_far, real_so_far[last]))


def mean_tokens(states: Tensor, cu_seqlens: Tensor) -> Tensor:
    """In fp32. An empty sequence gives zeros."""
    # `unsafe` leaves out a check of the offsets, which would wait for the GPU.
    sums = torch.segment_reduce(states.float(), "sum", offsets=cu_seqlens, unsafe=True, initial=0)
    return sums / cu_seqlens.diff().clamp(min=1)[:, None]
