"""Refuses numbers that a regression cannot learn from."""

import numpy as np

from bert_engine.data.examples.labels import Tally
from bert_engine.support.errors import UserError

_FEWEST_NUMBERS = 4  # of which one can be said to stand apart
_FARTHEST = 50  # times the range of all the others


def check_spread(cells: Tally, numbers: np.ndarray) -> None:
    """Takes the number of each cell. A code such as -999 would make all others nearly equal in standard units."""
    names, (distinct, firsts) = list(cells), np.unique(numbers, return_index=True)
    if len(distinct) == 1:
        raise UserError(f"{cells[names[0]].place}: every label is {names[0]:.60}, to seven digits; check the column")
    for end, others in ((0, distinct[1:]), (-1, distinct[:-1])) if len(distinct) >= _FEWEST_NUMBERS else ():
        if np.abs(others - distinct[end]).min() / _FARTHEST > np.ptp(others):
            name = names[firsts[end]]
            raise UserError(
                f"{cells[name].place}: the label {name:.60} lies so far from all others, {others[0]:g} to "
                f"{others[-1]:g}, that a model would not learn to tell those apart. Leave its rows out with "
                f"data.skip_labels=[{name:.60}], or train on logarithms"
            )
