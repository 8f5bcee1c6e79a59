"""Scores a reranker on rows: each query's own documents are ranked, and labelled pairs are also correlated."""

from collections.abc import Iterator

import numpy as np

from bert_engine.data.examples.examples import Examples, runs
from bert_engine.data.search.rows import Signal
from bert_engine.metrics.numbers import score_numbers
from bert_engine.metrics.ranking import score_rankings
from bert_engine.tasks.search.base import grades_of

_HAS_LABELS = (Signal.BINARY, Signal.LABELLED, Signal.BOTH)


def score_rows(examples: Examples, logits: np.ndarray, signal: Signal) -> dict[str, float]:
    metrics = score_rankings(_rankings(examples, logits, signal)) if can_rank(examples, signal) else {}
    if signal in _HAS_LABELS or not metrics:
        labels = examples["labels"].values
        metrics |= score_numbers(np.where(np.isnan(labels), examples["scores"].values, labels), logits).metrics
    return metrics


def can_rank(examples: Examples, signal: Signal) -> bool:
    """Returns whether the labels are grades, and some query has a relevant document and another one."""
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
        if len(ranked) > 1 and ranked.max() > 0:
            yield ranked.tolist(), ranked.tolist()
