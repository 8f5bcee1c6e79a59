"""Where a model is wrong on some rows: by class, by pair of classes, and one by one."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from bert_engine.metrics.counts import Counts

Pair = tuple[str | None, str | None]  # None where a label was missed, or given, with no other in its place


class Mistake(NamedTuple):
    place: str  # its file, and its line or row
    text: str
    actual: str | float
    predicted: str | float
    confidence: float  # the probability of what was predicted; for a number, the size of the error


class Analysis(NamedTuple):
    mistakes: list[Mistake]
    counts: Counts | None = None
    confusion: Counter[Pair] | None = None  # by the actual class and the predicted one


def confusion_of_sets(actual: np.ndarray, guessed: np.ndarray, names: Sequence[str]) -> Counter[Pair]:
    """A row's missed labels and its wrong ones are paired in their order, so that each is counted once."""
    pairs: Counter[Pair] = Counter({(n, n): int(c) for n, c in zip(names, (actual & guessed).sum(0), strict=True) if c})
    for row in np.flatnonzero((actual != guessed).any(1)):
        missed, wrong = (
            [names[at] for at in np.flatnonzero(one[row] & ~other[row]).tolist()]
            for one, other in ((actual, guessed), (guessed, actual))
        )
        pairs.update(zip_longest(missed, wrong))
    return pairs
