"""Deals the rows of a run out to its sources, each in its share."""

from collections.abc import Iterator, Sequence

import numpy as np

_ONE = 1 << 24


def deal(numbers: np.ndarray, weights: Sequence[float]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each source that gets any: which of the rows with these numbers are its, and their numbers among its own.

    The first source takes its share at even steps, the second its share of what is left, and so on. So every stretch
    of rows has the shares, and no row depends on those before it.
    """
    rows = np.arange(len(numbers))
    for source, weight in enumerate(weights):
        if not weight or not len(rows):
            continue
        share = max(1, round(_ONE * weight / sum(weights[source:])))
        before = numbers * share // _ONE
        taken = (numbers + 1) * share // _ONE > before
        if taken.any():
            yield source, rows[taken], before[taken]
        rows, numbers = rows[~taken], (numbers - before)[~taken]
