"""Exact search: each query's best documents, of a corpus that comes in pieces."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

_DOCUMENTS_AT_ONCE = 1 << 14
SCORES_AT_ONCE = {"cuda": 1 << 27, "cpu": 1 << 24}


def similarities(queries: Tensor, documents: Tensor, kind: str) -> Tensor:
    """Returns [..., queries, documents], where `kind` is a `similarity_fn_name` of sentence-transformers."""
    if kind in ("euclidean", "manhattan"):
        return -torch.cdist(queries, documents, 2 if kind == "euclidean" else 1)
    if kind == "cosine":
        queries, documents = F.normalize(queries, dim=-1), F.normalize(documents, dim=-1)
    return queries @ documents.mT


def paired_similarities(queries: Tensor, documents: Tensor, kind: str) -> Tensor:
    """Returns that of each query with the document in the same row."""
    return similarities(queries[:, None], documents[:, None], kind).flatten()


def nearest(queries: Tensor, pieces: Iterable[Tensor], count: int, kind: str) -> tuple[Tensor, Tensor]:
    """Returns the scores and the numbers of each query's best `count` documents, best first.

    Its memory grows with the queries, and not with the corpus.
    """
    scores, numbers = queries.new_zeros(len(queries), 0), queries.new_zeros(len(queries), 0, dtype=torch.long)
    first = 0
    for documents in _joined(pieces):
        blocks = queries.split(max(1, SCORES_AT_ONCE[queries.device.type] // len(documents)))
        best = [similarities(block, documents, kind).topk(min(count, len(documents)), sorted=False) for block in blocks]
        scores = torch.cat([scores, torch.cat([one.values for one in best])], 1)
        numbers = torch.cat([numbers, torch.cat([one.indices for one in best]) + first], 1)
        scores, kept = scores.topk(min(count, scores.shape[1]))
        numbers, first = numbers.gather(1, kept), first + len(documents)
    return scores, numbers


def _joined(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields blocks of one size, so that ties fall alike in whatever pieces the corpus came."""
    waiting: list[Tensor] = []
    for piece in pieces:
        waiting.append(piece)
        if sum(map(len, waiting)) > _DOCUMENTS_AT_ONCE:
            *full, rest = torch.cat(waiting).split(_DOCUMENTS_AT_ONCE)
            yield from full
            waiting = [rest]
    if waiting:
        yield torch.cat(waiting)
