"""Scores a reranker on rows: each query's own documents are ranked, and labelled pairs are also correlated."""

from collections.abc import Iterator

import numpy as np

from bert_engine.data.examples.examples import Examples, runs
from bert_engine.data.search.rows import Signal
from bert_engine.metrics import Scores
from bert_engine.metrics.numbers import score_numbers
from bert_engine.metrics.ranking import score_rankings
from bert_engine.tasks.search.base import grades_of

_HAS_LABELS = (Signal.BINARY, Signal.LABELLED, Signal.BOTH)


def score_rows(examples: Examples, logits: np.ndarray, signal: Signal) -> Scores:
    metrics, details = {}, []
    if can_rank(examples, signal):
        rankings, texts = list(_rankings(examples, logits, signal)), examples["texts"]
        metrics, queries = score_rankings(rankings), len(np.unique(texts.values[texts.offsets[:-1]]))
        if len(rankings) < queries:
            details.append(
                f"{len(rankings):,} of the {queries:,} queries are ranked. The others have no relevant document, or "
                "none that is less relevant than another"
            )
    if signal in _HAS_LABELS or not metrics:
        metrics |= score_numbers(_targets(examples), logits).metrics
    return Scores(metrics, details)


def can_score(examples: Examples) -> bool:
    """Returns whether any pair should score higher than another."""
    return bool(np.ptp(_targets(examples)))


def _targets(examples: Examples) -> np.ndarray:
    labels = examples["labels"].values
    return np.where(np.isnan(labels), examples["scores"].values, labels)


def can_rank(examples: Examples, signal: Signal) -> bool:
    """Returns whether the labels are grades, and some query has a relevant document and a less relevant one."""
    grades = grades_of(examples, signal)
    return bool((grades == grades.round()).all()) and next(_rankings(examples, grades, signal), None) is not None


def _rankings(examples: Examples, logits: np.ndarray, signal: Signal) -> Iterator[tuple[list[float], list[float]]]:
    """Yields the grades of each query's distinct documents in the model's order. A tie counts against the model.

    A query whose documents no order could rank well or badly is left out.
    """
    texts, grades = examples["texts"], grades_of(examples, signal)
    places = runs(texts.offsets[:-1] + 1, texts.lengths - 1)
    queries, documents = texts.values[texts.offsets[texts.owners[places]]], texts.values[places]
    by_pair = np.lexsort((-grades, documents, queries))
    is_first = np.r_[True, (np.diff(queries[by_pair]) != 0) | (np.diff(documents[by_pair]) != 0)]
    kept = by_pair[is_first]
    order = kept[np.lexsort((grades[kept], -logits[kept], queries[kept]))]
    for ranked in np.split(grades[order], np.flatnonzero(np.diff(queries[order])) + 1):
        if ranked.max() > max(ranked.min(), 0):
            yield ranked.tolist(), ranked.tolist()
