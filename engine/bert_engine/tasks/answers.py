"""A task's predictions for some rows, as columns, so that a writer needs no Python object for each number."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Chosen(NamedTuple):
    """For each row, one of `names`."""

    names: Sequence[str]
    ids: np.ndarray


class ByName(NamedTuple):
    """For each row, a number for each of `names`."""

    names: Sequence[str]
    values: np.ndarray

    @classmethod
    def of(cls, names: Sequence[str], values: np.ndarray) -> "ByName":
        """A name that comes again, as in some published models, gets its place from 0 as a suffix."""
        if len(set(names)) < len(names):
            names = [name if names.index(name) == at else f"{name}#{at}" for at, name in enumerate(names)]
        return cls(names, values)


class Plain(NamedTuple):
    """For each row, anything that JSON holds, or None to leave the key out. `example` shows a table their type."""

    values: Sequence[Any]
    example: Any


class Kept(NamedTuple):
    """For each row, a cell of the input."""

    column: str
    values: Sequence[Any]


Answer = np.ndarray | Chosen | ByName | Plain | Kept  # An array has a number, or a list of them, for each row.
Answers = Mapping[str, Answer]


def rounded(values: Tensor) -> np.ndarray:
    """Returns numbers that print no more digits than fp32 has."""
    return values.numpy().astype(np.float64).round(7)


def with_kept(answers: Answers, rows: Sequence[Sequence[Any]], keep: Sequence[str]) -> Answers:
    """Puts the cells that end each row before its answers. One that is called like an answer gets `input_` in front."""
    kept: dict[str, Answer] = {}
    for place, column in enumerate(keep, -len(keep)):
        name = column
        while name in answers or (name != column and name in keep):
            name = f"input_{name}"
        kept[name] = Kept(column, [row[place] for row in rows])
    return {**kept, **answers}


def as_dicts(answers: Answers) -> Iterator[dict[str, Any]]:
    optional = [name for name, column in answers.items() if isinstance(column, Plain)]
    for values in zip(*map(as_list, answers.values()), strict=True):
        row = dict(zip(answers, values, strict=True))
        for name in optional:
            if row[name] is None:
                del row[name]
        yield row


def as_list(column: Answer) -> Sequence[Any]:
    if isinstance(column, Chosen):
        return [column.names[index] for index in column.ids.tolist()]
    if isinstance(column, ByName):
        return [dict(zip(column.names, row, strict=True)) for row in column.values.tolist()]
    return column.tolist() if isinstance(column, np.ndarray) else column.values
