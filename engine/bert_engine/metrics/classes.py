"""Scores for one label a text, and for several."""

from collections.abc import Sequence

import numpy as np

from bert_engine.metrics import Scores
from bert_engine.metrics.counts import Counts

_REMEDY = "Train for longer, and for a rare class try task.class_weights=balanced"


def count_classes(actual: np.ndarray, guessed: np.ndarray, names: Sequence[str]) -> Counts:
    return Counts(
        names, *(np.bincount(ids, minlength=len(names)) for ids in (actual, guessed, actual[actual == guessed]))
    )


def count_sets(actual: np.ndarray, guessed: np.ndarray, names: Sequence[str]) -> Counts:
    return Counts(names, actual.sum(0), guessed.sum(0), (actual & guessed).sum(0))


def score_classes(actual: np.ndarray, guessed: np.ndarray, names: Sequence[str]) -> Scores:
    """The macro average is over the classes that occur in either, as scikit-learn's."""
    right, counts = actual == guessed, count_classes(actual, guessed, names)
    metrics = {"accuracy": float(right.mean()), "macro_f1": float(counts.f1[counts.seen].mean())}
    commonest, share = int(counts.actual.argmax()), counts.actual.max() / len(actual)
    details = [
        *counts.weakest("Weakest classes"),
        f"Always guessing {names[commonest]!r:.60} would score accuracy {share:.4f}  macro_f1 "
        f"{2 * share / (1 + share) / np.count_nonzero(counts.actual):.4f}",
    ]
    if np.count_nonzero(counts.guessed) == 1 and share < 1:
        details.append(f"Warning: the model gives only one class, {names[guessed[0]]!r:.60}. {_REMEDY}")
    return Scores(metrics, details)


def score_sets(actual: np.ndarray, guessed: np.ndarray, names: Sequence[str]) -> Scores:
    """For bools of [examples, labels]. An example is accurate if all its labels are."""
    counts = count_sets(actual, guessed, names)
    metrics = {
        "accuracy": float((actual == guessed).all(1).mean()),
        "macro_f1": float(counts.f1.mean()),
        "micro_f1": counts.pooled().f1.item(),
    }
    # The best constant guess is some number of the commonest labels.
    right = np.cumsum(np.sort(counts.actual)[::-1])
    constant = (2 * right / (right[-1] + len(actual) * np.arange(1, len(names) + 1))).max()
    details = [*counts.weakest("Weakest classes"), f"Always guessing the same would score micro_f1 {constant:.4f}"]
    if (guessed == guessed[0]).all() and (actual != actual[0]).any():
        details.append(
            f"Warning: the model gives every row {'the same labels' if guessed.any() else 'no label'}. {_REMEDY}"
        )
    return Scores(metrics, details)
