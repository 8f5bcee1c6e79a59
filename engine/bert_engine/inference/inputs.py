"""The rows to predict for, from what a program gives: texts, pairs, lists of words, dicts, tables or files."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bert_engine.data.files import Part, name_some, open_table
from bert_engine.data.files.decoding import whole_characters
from bert_engine.data.files.parts import InMemorySplits, arrow_column, is_empty, is_table
from bert_engine.data.files.records import JOIN
from bert_engine.data.inputs import find_to_score
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Row, Task


class Input(NamedTuple):
    part: Part
    task: Task[Any]  # which reads it


def rows_of(
    task: Task[Any], inputs: Any, keep: Sequence[str], given: Mapping[str, Any]
) -> tuple[Task[Any], Iterable[Row], Sequence[str]]:
    """Returns the task that suits the rows, the rows, and the names of the cells that end each: `keep`, for a table."""
    if isinstance(inputs, os.PathLike | Mapping) or is_table(inputs):
        return _of_tables(task, as_table(inputs), keep, given)
    if isinstance(inputs, bytes) or not isinstance(inputs, Iterable) or getattr(inputs, "ndim", 1) == 0:
        raise UserError(f"the input must be a list of texts or a table; got {inputs!r:.60}")
    if _is_one_row(inputs, task):
        raise UserError(f"this {type(inputs).__name__} has the names of a table's row; put a single row into a list")
    items = [inputs] if isinstance(inputs, str) else _as_list(inputs)
    if items and isinstance(_as_dict(items[0]), Mapping):
        return _of_tables(task, as_table(items), keep, given)
    rows = [_row(item, number, takes_words=task.head == "tag") for number, item in enumerate(items)]
    if len(counts := set(map(len, rows))) > 1:
        raise UserError(f"every item must have equally many texts; some have {min(counts)} and some {max(counts)}")
    return task.with_texts(len(rows[0])) if rows else task, rows, ()


def as_table(data: Any) -> Any:
    """Returns a pyarrow table for a list of dicts or a dict of columns, and anything else as it is."""
    if isinstance(data, list | tuple) and data and isinstance(_as_dict(data[0]), Mapping):
        data = list(map(_as_dict, data))
        if strays := [number for number, row in enumerate(data) if not isinstance(row, Mapping)]:
            raise UserError(f"item {strays[0]} of the input must be a dict, as the first is")
        data = {key: [row.get(key) for row in data] for key in dict.fromkeys(itertools.chain(*data))}
    if not _is_columns(data):
        return data
    indexes = {name: list(cells.keys()) for name, cells in data.items() if hasattr(cells, "keys")}
    for (first, index), (second, other) in itertools.pairwise(indexes.items()):
        if index != other:
            raise UserError(
                f"the columns {first!r:.60} and {second!r:.60} differ in their index; put them in one table"
            )
    try:
        import pyarrow

        return pyarrow.table({str(name): arrow_column(_as_list(cells)) for name, cells in data.items()})
    except ImportError:
        raise UserError("a table in memory needs pyarrow; run: pip install pyarrow") from None
    except (TypeError, ValueError) as error:
        raise UserError(f"cannot read these columns as a table: {error}") from None


def find_parts(data: Any, task: Task[Any]) -> list[Part]:
    """Returns what is scored of `data`, and reports the files and splits that are not."""
    source = find_to_score(data, task.data)
    if source.passed_over:
        task.report(f"Not read: {name_some(source.passed_over)}")
    return source.parts


def task_for(task: Task[Any], part: Part, given: Mapping[str, Any]) -> Task[Any]:
    """Returns the task that reads `part`, whose texts may have another name than those of the training data had."""
    data, choices = task.data, list(dict.fromkeys(task.text_choices()))
    if "data.text_column" in given or not choices[1:]:
        return task
    table = open_table(part, {name: name for name in choices}, data.dialect)
    if table is None or not (found := [name for name in choices if table.sources_of(name)]):
        return task
    others = [name for name in found if not set(table.sources_of(name)) <= set(table.sources_of(found[0]))]
    if others or data.text_column not in (found[0], "text"):
        unused = f", and not of {name_some(list(map(repr, others)))}" * bool(others)
        task.report(f"{part.name}: the texts are those of {found[0]!r}{unused}; data.text_column names others")
    return task if found[0] == data.text_column else task.with_columns(text_column=found[0])


def _is_series(value: Any) -> bool:
    return hasattr(value, "iloc") and value.ndim == 1


def _is_columns(inputs: Any) -> bool:
    """A batch of `datasets.Dataset.map` is a mapping of lists, whereas a `DatasetDict` is one of tables."""
    if not isinstance(inputs, Mapping):
        return False
    if not inputs or any(isinstance(column, str) or not isinstance(column, Iterable) for column in inputs.values()):
        raise UserError("a dict is read as columns, and each must be a list; put a single row into a list")
    return not InMemorySplits.takes(inputs)


def _is_one_row(inputs: Any, task: Task[Any]) -> bool:
    """A Series is a column of texts, unless its index names the column of the texts."""
    names = (name for choice in task.text_choices() for name in choice.split(JOIN))
    return hasattr(inputs, "_asdict") or (_is_series(inputs) and any(name in inputs.index for name in names))


def _as_dict(item: Any) -> Any:
    """Named tuples and pandas' rows are read by their names, or a label beside a text would make a pair with it."""
    return item._asdict() if hasattr(item, "_asdict") else item.to_dict() if _is_series(item) else item


def _as_list(cells: Any) -> list[Any]:
    """A mapping has them by row, as `DataFrame.to_dict()` gives."""
    return list(cells.values()) if isinstance(cells, Mapping) else getattr(cells, "to_pylist", lambda: list(cells))()


def _of_tables(
    task: Task[Any], tables: Any, keep: Sequence[str], given: Mapping[str, Any]
) -> tuple[Task[Any], Iterable[Row], Sequence[str]]:
    parts = find_parts(tables, task)
    rows = (task_for(task, part, given).rows_to_predict(part, keep) for part in parts)
    return task, itertools.chain.from_iterable(rows), keep


def _row(item: Any, number: int, takes_words: bool) -> Row:
    if not isinstance(item, tuple | list | np.ndarray):
        return (_text(item, number),)
    texts = [_text(one, number) for one in item]
    return (texts,) if takes_words else texts


def _text(value: Any, number: int) -> str:
    if isinstance(value, str):
        return whole_characters(value)
    if is_empty(value):
        return ""
    raise UserError(f"item {number} of the input must be a text; got {value!r:.60}")
