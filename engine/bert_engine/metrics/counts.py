"""Precision, recall and F1 by class, and the report that names the weakest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bert_engine.support.errors import printable

_WEAKEST = 5


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """0 of 0 is 0, as in scikit-learn and seqeval."""
    return part / np.maximum(whole, 1)


@dataclass(frozen=True)
class Counts:
    """For each class, how often it was the answer, how often the guess, and how often both."""

    names: Sequence[str]
    actual: np.ndarray
    guessed: np.ndarray
    right: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return _share(self.right, self.guessed)

    @property
    def recall(self) -> np.ndarray:
        return _share(self.right, self.actual)

    @property
    def f1(self) -> np.ndarray:
        return _share(2 * self.right, self.actual + self.guessed)

    @property
    def seen(self) -> np.ndarray:
        return np.flatnonzero(self.actual + self.guessed)

    def pooled(self) -> "Counts":
        """All classes as one, for micro averages."""
        return Counts(["all"], *(counts.sum(keepdims=True) for counts in (self.actual, self.guessed, self.right)))

    def weakest(self, heading: str) -> list[str]:
        """A table of those with the lowest F1, the larger first among equals."""
        f1, precision, recall = self.f1, self.precision, self.recall
        shown = sorted(self.seen, key=lambda one: (f1[one], -self.actual[one]))[:_WEAKEST]
        names = {one: printable(self.names[one]) for one in shown}
        width = max([len(heading) - 2, *map(len, names.values())])
        rows = [
            f"  {name:{width}}  {f1[one]:5.3f}  {precision[one]:9.3f}  {recall[one]:6.3f}  {self.actual[one]:5}"
            for one, name in names.items()
        ]
        return [f"{heading:{width + 2}}     F1  precision  recall  count", *rows] if rows else []
