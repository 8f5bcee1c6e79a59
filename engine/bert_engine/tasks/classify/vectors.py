"""Reads cells that have a value for each label: flags, or the probabilities that are called soft targets."""

import ast
import json
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from bert_engine.data.examples.labels import Tally, as_number, spell
from bert_engine.support.errors import UserError

_FLAGS = dict.fromkeys(("true", "yes", "y", "x"), 1.0) | dict.fromkeys(("false", "no", "n", "-", ""), 0.0)
_SUM_TOLERANCE = 0.03  # Probabilities are often saved with two digits.


class Vectors(NamedTuple):
    names: list[str]  # "0", "1" and so on, where the values go by their place
    values: np.ndarray  # [cells, names]

    @property
    def are_soft(self) -> bool:
        return bool(((self.values > 0) & (self.values < 1)).any())

    @property
    def sum_to_one(self) -> np.ndarray:
        return np.abs(self.values.sum(1) - 1) <= _SUM_TOLERANCE


def as_mapping(cell: str) -> dict[str, str] | None:
    """Returns the mapping that JSON or Python spells so, if either does."""
    if not (cell.startswith(('{"', "{'")) and cell.endswith("}")):
        return None
    try:
        found = json.loads(cell) if cell[1] == '"' else ast.literal_eval(cell)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return {spell(name): spell(value) for name, value in found.items()} if isinstance(found, dict) else None


def find_vectors(cells: Tally, lists: Mapping[str, list[str]]) -> Vectors | None:
    """Returns None unless the cells are mappings, or lists of flags or of fractions. Other numbers are ids."""
    mappings = {cell: found for cell in cells if (found := as_mapping(cell)) is not None}
    if not mappings:
        if not _hold_values(cells, lists):
            return None
        mappings = {cell: {str(place): item for place, item in enumerate(items)} for cell, items in lists.items()}
        width = len(next(iter(lists.values())))
        for cell in (cell for cell, items in lists.items() if len(items) != width):
            raise UserError(
                f"{cells[cell].place}: there are {len(lists[cell])} values, where the first row has {width}; give "
                "each row one for each label"
            )
    for cell in (cell for cell in cells if cell not in mappings):
        other = cells[next(iter(mappings))].place
        raise UserError(
            f"{cells[cell].place}: the label {cell!r:.60} does not have a value for each class, as that of {other} "
            "has; mend or remove one of the rows"
        )
    places = {name: place for place, name in enumerate({name: 0 for some in mappings.values() for name in some})}
    values = np.zeros((len(cells), len(places)), np.float32)
    for row, (cell, sighting) in enumerate(cells.items()):
        for name, item in mappings[cell].items():
            values[row, places[name]] = _as_probability(item, name, sighting.place)
    return Vectors(list(places), values)


def _hold_values(cells: Tally, lists: Mapping[str, list[str]]) -> bool:
    """Lists of ids have whole numbers, none of them twice, and differ in length or go beyond 0 and 1."""
    items: Collection[str] = {item for some in lists.values() for item in some}
    numbers = [_FLAGS[item.casefold()] if item.casefold() in ("true", "false") else as_number(item) for item in items]
    if not items or None in numbers:
        return False
    lengths = {len(some) for some in lists.values()}
    has_one_length, repeats = len(lengths) == 1 < max(lengths), any(len(set(one)) < len(one) for one in lists.values())
    if any(number and number != int(number) for number in numbers):
        return has_one_length or all(number is not None and 0 <= number <= 1 for number in numbers)
    return (has_one_length or repeats) if set(numbers) <= {0, 1} else has_one_length and repeats


def _as_probability(item: str, name: str, place: str) -> float:
    number = _FLAGS.get(item.casefold(), as_number(item))
    if number is None or not 0 <= number <= 1:
        raise UserError(
            f"{place}: the value for the label {name!r:.60} must be a flag or a probability, from 0 to 1; got "
            f"{item!r:.60}. Mend the row, or leave such rows out with data.skip_labels"
        )
    return float(number)
