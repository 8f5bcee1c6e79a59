"""Scores for one label a text, for several, and for a number."""

from collections.abc import Sequence

import numpy as np

from bert_engine.metrics.counts import Counts
from bert_engine.training.datasets.base import Scores


def score_classes(actual: np.ndarray, guessed: np.ndarray, names: Sequence[str]) -> Scores:
    """The macro average is over the classes that occur in either, as scikit-learn's."""
    right = actual == guessed
    counts = Counts(names, *(np.bincount(ids, minlength=len(names)) for ids in (actual, guessed, actual[right])))
    metrics = {"accuracy": float(right.mean()), "macro_f1": float(counts.f1[counts.seen].mean())}
    return Scores(metrics, counts.weakest("Weakest classes"))


def score_sets(actual: np.ndarray, guessed: np.ndarray, names: Sequence[str]) -> Scores:
    """For bools of [examples, labels]. An example is accurate if all its labels are."""
    counts = Counts(names, actual.sum(0), guessed.sum(0), (actual & guessed).sum(0))
    metrics = {
        "accuracy": float((actual == guessed).all(1).mean()),
        "macro_f1": float(counts.f1.mean()),
        "micro_f1": counts.pooled().f1.item(),
    }
    return Scores(metrics, counts.weakest("Weakest classes"))


def score_numbers(actual: np.ndarray, guessed: np.ndarray) -> Scores:
    actual, guessed = actual.astype(np.float64), guessed.astype(np.float64)
    return Scores(
        {
            "pearson": _correlation(actual, guessed),
            "spearman": _correlation(_ranks(actual), _ranks(guessed)),
            "mse": float(np.square(actual - guessed).mean()),
        }
    )


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """0 where either is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - (sizes - 1) / 2)[group]
