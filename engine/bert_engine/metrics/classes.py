"""Scores for one label a text, and for several."""

from collections.abc import Sequence

import numpy as np

from bert_engine.metrics import Scores
from bert_engine.metrics.counts import Counts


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
