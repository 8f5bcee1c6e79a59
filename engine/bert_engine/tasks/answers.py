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


class Plain(NamedTuple):
    """For each row, anything that JSON holds, or None to leave the key out. `example` shows a table their type."""

    values: Sequence[Any]
    example: Any


Answers = Mapping[str, np.ndarray | Chosen | ByName | Plain]  # An array has a number, or a list of them, for each row.


def rounded(values: Tensor) -> np.ndarray:
    """Returns numbers that print no more digits than fp32 has."""
    return values.numpy().astype(np.float64).round(7)


def as_dicts(answers: Answers) -> Iterator[dict[str, Any]]:
    for row in zip(*map(_as_list, answers.values()), strict=True):
        yield {key: value for key, value in zip(answers, row, strict=True) if value is not None}


def _as_list(column: np.ndarray | Chosen | ByName | Plain) -> Sequence[Any]:
    if isinstance(column, Chosen):
        return [column.names[index] for index in column.ids.tolist()]
    if isinstance(column, ByName):
        return [dict(zip(column.names, row, strict=True)) for row in column.values.tolist()]
    return column.values if isinstance(column, Plain) else column.tolist()
