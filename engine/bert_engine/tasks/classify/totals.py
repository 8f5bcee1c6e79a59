"""Finds the sums that a spreadsheet has under or within a column of numbers."""

import math
import re

from bert_engine.data.examples.labels import as_number
from bert_engine.support.errors import UserError

_TOTAL = re.compile(r"((grand |sub-?)?(totals?|sum)|average|mean):?", re.IGNORECASE)
_FEWEST_ROWS = 5  # above a last row that only its value gives away


class TotalCheck:
    """Takes the rows of one table in turn. A total has a number that no row before it has."""

    def __init__(self) -> None:
        self._numbers: dict[str, float | None] = {}
        self._count, self._sum = 0, 0.0
        self._last: tuple[str, float, str] | None = None

    def add(self, text: str, cell: str, is_new: bool, place: str) -> None:
        if cell not in self._numbers:
            self._numbers[cell] = None if (exact := as_number(cell)) is None else float(exact)
        number, self._last = self._numbers[cell], None
        if number is None:
            return
        if is_new:
            self._last = (caption := text[:40].strip()), number, place
            if self._count > 1 and (not caption or _TOTAL.fullmatch(caption)) and _is_near(number, self._sum):
                raise _refusal(place)
        self._count, self._sum = self._count + 1, self._sum + number

    def finish(self) -> None:
        if self._last is None or self._count < 2:
            return
        caption, number, place = self._last
        rows, others = self._count - 1, self._sum - number
        is_sum = rows >= _FEWEST_ROWS and abs(number) > 2 and len(caption.split()) <= 3 and _is_near(number, others)
        if is_sum or _TOTAL.fullmatch(caption) or (not caption and _is_near(number, others / rows)):
            raise _refusal(place)


def _is_near(number: float, total: float) -> bool:
    """A spreadsheet saves the digits that it shows, so its sum may be a little off."""
    return math.isclose(number, total, rel_tol=1e-4)


def _refusal(place: str) -> UserError:
    return UserError(f"{place}: this row is a total of those above it, and no example; remove it")
