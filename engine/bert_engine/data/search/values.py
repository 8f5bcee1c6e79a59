"""Reads the cells of a row of search data: passages, labels and scores, each alone or as a list."""

import ast
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from bert_engine.data.examples.cells import as_list, as_text
from bert_engine.data.files import Record
from bert_engine.support.errors import UserError

_MATCH = r"relevant|match|duplicate|similar|equivalent|paraphrase|entail(ment|s|ed)|correct"
_YES = re.compile(rf"true|yes|same|pos(itive)?|{_MATCH}")
_NO = re.compile(rf"false|no|different|neg(ative)?|(not|non|no|ir|in|dis|mis)[_ -]?({_MATCH})")
_LARGEST = 1e15  # whose square fp32 still holds


class Passage(NamedTuple):
    text: str
    score: Any = None  # as the file has it


def read_passages(value: Any, record: Record, key: str) -> tuple[list[Passage], bool]:
    """Returns them, and whether the cell is a list. A passage is a text, or an object with `title` and `text`."""
    if isinstance(value, str) and value.startswith(("[{'", '[{"', "{'", '{"')) and "text" in value:
        value = _as_objects(value) or value
    several = as_list(value, quoted=True)
    return [_passage(one, record, key) for one in ([value] if several is None else several)], several is not None


def _as_objects(text: str) -> Any:
    """pandas writes them into a CSV as Python prints them. A text that merely looks like one stays text."""
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    objects = value if isinstance(value, list) else [value]
    return value if all(isinstance(one, dict) and "text" in one and len(one) > 1 for one in objects) else None


def _passage(value: Any, record: Record, key: str) -> Passage:
    if not isinstance(value, dict):
        return Passage(as_text(value, record, key))
    if "text" not in value:
        raise UserError(f"{record.place}: a passage must be a text, or have the key text; got {value!r:.60}. Mend it")
    text = " ".join(filter(None, (as_text(value.get(name), record, key) for name in ("title", "text"))))
    return Passage(text, value.get("score"))


def read_numbers(value: Any, record: Record, column: str, classes: Sequence[str] | None = None) -> list[float]:
    """An empty cell gives none. `classes` are the names that a data set has for the column's integers."""
    several = as_list(value)
    if several is None and not as_text(value, record, column).strip():
        return []
    return [_number(one, record, column, classes) for one in ([value] if several is None else several) if one != ""]


def _number(value: Any, record: Record, column: str, classes: Sequence[str] | None) -> float:
    if classes and isinstance(value, int):
        value = classes[value] if 0 <= value < len(classes) else None
    number = as_grade(value)
    if not abs(number) < _LARGEST:
        raise UserError(
            f"{record.place}: the column {column!r:.60} must have numbers, or true and false; got {value!r:.60}. "
            f"Mend the row, or leave the column out with data.ignore_columns=[{column:.60}]"
        )
    return number


def as_grade(value: Any) -> float:
    """Returns a cell's number, 1 or 0 for a word such as `relevant` or `no`, and NaN for anything else."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        word = str(value).strip().casefold()
        return 1.0 if _YES.fullmatch(word) else 0.0 if _NO.fullmatch(word) else math.nan
