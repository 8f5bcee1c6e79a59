"""Exact search: each query's best documents, of a corpus that comes in pieces."""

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


class Nearest:
    """Keeps each query's best `count` documents, in memory that grows with the queries and not with the corpus."""

    def __init__(self, queries: Tensor, count: int, kind: str) -> None:
        self._queries, self._count, self._kind = queries, count, kind
        self._scores = queries.new_zeros(len(queries), 0)
        self._numbers, self._searched = self._scores.long(), 0
        self._waiting: list[Tensor] = []

    def add(self, documents: Tensor) -> None:
        """They are searched in blocks of one size, so that ties fall alike in whatever pieces the corpus comes."""
        self._waiting.append(documents)
        if sum(map(len, self._waiting)) > _DOCUMENTS_AT_ONCE:
            *full, rest = torch.cat(self._waiting).split(_DOCUMENTS_AT_ONCE)
            self._waiting = [rest]
            for block in full:
                self._search(block)

    def result(self) -> tuple[Tensor, Tensor]:
        """Returns their scores and their numbers, best first."""
        if self._waiting:
            self._search(torch.cat(self._waiting))
            self._waiting = []
        return self._scores, self._numbers

    def _search(self, documents: Tensor) -> None:
        blocks = self._queries.split(max(1, SCORES_AT_ONCE[documents.device.type] // len(documents)))
        count = min(self._count, len(documents))
        best = [similarities(block, documents, self._kind).topk(count, sorted=False) for block in blocks]
        scores = torch.cat([self._scores, torch.cat([one.values for one in best])], 1)
        numbers = torch.cat([self._numbers, torch.cat([one.indices for one in best]) + self._searched], 1)
        self._scores, kept = scores.topk(min(self._count, scores.shape[1]))
        self._numbers, self._searched = numbers.gather(1, kept), self._searched + len(documents)
