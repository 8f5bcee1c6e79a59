"""Chooses each pair's negatives from the documents that are nearest to its query."""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bert_engine.config.mining import MiningKeys
from bert_engine.inference.mining.pairs import MiningPairs
from bert_engine.metrics.nearest import Nearest, paired_similarities, similarities
from bert_engine.support.progress import progress
from bert_engine.tasks.embed.searching import in_pieces, tokenized
from bert_engine.tasks.embed.task import Embed

_SAMPLE = 256  # documents


class Found(NamedTuple):
    scores: np.ndarray  # [queries, ranks], best first
    documents: np.ndarray  # likewise
    positive_scores: np.ndarray  # of each match
    usual_scores: np.ndarray  # each query's mean, with documents from all over the corpus


def search(task: Embed, outputs_of: Callable[..., Tensor], pairs: MiningPairs, ranks: int) -> Found:
    asked, answers = np.array(list(pairs.matches)).T
    with progress("Mining", len(pairs.queries) + len(pairs.documents), unit="texts") as advance:

        def vectors(texts: dict[str, int], role: str) -> Iterator[Tensor]:
            for piece in tokenized(task.tokenize_as, in_pieces(texts), role):
                yield task.arrays(outputs_of(piece))
                advance(piece.count)

        queries = torch.cat(list(vectors(pairs.queries, "query")))
        positive_scores, by_answer = queries.new_zeros(len(asked)), np.argsort(answers)
        in_order, sample, stride = answers[by_answer], [], -(-len(pairs.documents) // _SAMPLE)
        nearest, first = Nearest(queries, ranks, task.similarity), 0
        for piece in vectors(pairs.documents, "document"):
            own = by_answer[slice(*np.searchsorted(in_order, [first, first + len(piece)]))]
            positive_scores[own] = paired_similarities(
                queries[asked[own]], piece[answers[own] - first], task.similarity
            )
            sample.append(piece[-first % stride :: stride].clone())
            nearest.add(piece)
            first += len(piece)
    usual = similarities(queries, torch.cat(sample), task.similarity).mean(1)
    return Found(*(one.cpu().numpy() for one in (*nearest.result(), positive_scores, usual)))


class Chooser:
    """Counts what it passes over on the way to each pair's last negative."""

    def __init__(self, pairs: MiningPairs, found: Found, keys: MiningKeys) -> None:
        self.queries, self.documents = list(pairs.queries), list(pairs.documents)
        self._pairs, self._found, self._keys = pairs, found, keys
        self._key_of = functools.cache(lambda document: _key(self.documents[document]))
        self.known = self.within_margin = self.short = 0

    def __iter__(self) -> Iterator[tuple[str, list[str]]]:
        """Yields each pair's query, and its positive followed by its negatives."""
        query_keys, barred = list(map(_key, self.queries)), defaultdict[int, set[int]](set)
        for query, positive in self._pairs.matches:
            barred[query_keys[query]] |= {query_keys[query], self._key_of(positive)}
        for (query, positive), score in zip(self._pairs.matches, self._found.positive_scores.tolist(), strict=True):
            negatives = self._choose(query, score, barred[query_keys[query]])
            self.short += len(negatives) < self._keys.negatives
            yield self.queries[query], [self.documents[document] for document in (positive, *negatives)]

    def _choose(self, query: int, positive_score: float, barred: set[int]) -> list[int]:
        margin, ranks, chosen = self._keys.margin, slice(self._keys.min_rank - 1, None), dict[int, int]()
        # A share of the score itself would not do, since some models give all texts cosines of 0.7 to 1.
        lead = abs(positive_score - float(self._found.usual_scores[query]))
        ceiling = np.inf if margin is None else positive_score - margin * lead
        candidates = self._found.documents[query, ranks].tolist(), self._found.scores[query, ranks].tolist()
        for document, score in zip(*candidates, strict=True):
            if self._key_of(document) in barred:
                self.known += 1
            elif score >= ceiling:
                self.within_margin += 1
            else:
                chosen.setdefault(self._key_of(document), document)
                if len(chosen) == self._keys.negatives:
                    break
        return list(chosen.values())


def _key(text: str) -> int:
    """Returns the same number for texts that differ only in case, spacing, a last stop, or the form of characters."""
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text)
    return hash("".join(plain.casefold().split()).rstrip(".?!"))
