"""The rows to predict for, from what a program gives: texts, pairs, lists of words, dicts, tables or files."""

import itertools
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bert_engine.data.files import Part, name_some, open_table
from bert_engine.data.files.decoding import whole_characters
from bert_engine.data.files.parts import InMemorySplits, arrow_column, is_empty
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
    if isinstance(inputs, os.PathLike | Mapping) or hasattr(inputs, "columns") or hasattr(inputs, "with_format"):
        return _of_tables(task, as_table(inputs), keep, given)
    if isinstance(inputs, bytes) or not isinstance(inputs, Iterable) or getattr(inputs, "ndim", 1) == 0:
        raise UserError(f"the input must be a list of texts or a table; got {inputs!r:.60}")
    if name := _text_column_among(getattr(inputs, "keys", tuple)(), task):
        raise UserError(
            f"this Series has {name!r:.60} in its index, as a table's row does; put a single row into a list"
        )
    items = [inputs] if isinstance(inputs, str) else _as_list(inputs)
    items = _as_dicts(items, task)
    if items and isinstance(items[0], Mapping):
        return _of_tables(task, as_table(items), keep, given)
    rows = [_row(item, number, takes_words=task.head == "tag") for number, item in enumerate(items)]
    if len(counts := set(map(len, rows))) > 1:
        raise UserError(f"every item must have equally many texts; some have {min(counts)} and some {max(counts)}")
    return task.with_texts(len(rows[0])) if rows else task, rows, ()


def as_table(data: Any) -> Any:
    """Returns a pyarrow table for a list of dicts or a dict of columns, and anything else as it is."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        if strays := [number for number, row in enumerate(data) if not isinstance(row, Mapping)]:
            raise UserError(f"item {strays[0]} of the input must be a dict, as the first is")
        data = {key: [row.get(key) for row in data] for key in dict.fromkeys(itertools.chain(*data))}
    if not _is_columns(data):
        return data
    try:
        import pyarrow

        return pyarrow.table({str(name): arrow_column(_as_list(cells)) for name, cells in data.items()})
    except ImportError:
        raise UserError("a table in memory needs pyarrow; run: pip install pyarrow") from None
    except (TypeError, ValueError) as error:
        raise UserError(f"cannot read these columns as a table: {error}") from None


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


def _is_columns(inputs: Any) -> bool:
    """A batch of `datasets.Dataset.map` is a mapping of lists, whereas a `DatasetDict` is one of tables."""
    if not isinstance(inputs, Mapping):
        return False
    if not inputs or any(isinstance(column, str) or not isinstance(column, Iterable) for column in inputs.values()):
        raise UserError("a dict is read as columns, and each must be a list; put a single row into a list")
    return not InMemorySplits.takes(inputs)


def _text_column_among(names: Container[Any], task: Task[Any]) -> str | None:
    return next((name for choice in task.text_choices() for name in choice.split(JOIN) if name in names), None)


def _as_dicts(items: list[Any], task: Task[Any]) -> list[Any]:
    """Named tuples and pandas' rows are read by their names, or a label beside a text would make a pair with it."""
    if items and hasattr(items[0], "iloc"):
        return [item.to_dict() if hasattr(item, "iloc") else item for item in items]
    if items and _text_column_among(getattr(items[0], "_fields", ()), task):
        return [item._asdict() if hasattr(item, "_asdict") else item for item in items]
    return items


def _as_list(cells: Any) -> list[Any]:
    """A mapping has them by row, as `DataFrame.to_dict()` gives."""
    return list(cells.values()) if isinstance(cells, Mapping) else getattr(cells, "to_pylist", lambda: list(cells))()


def _of_tables(
    task: Task[Any], tables: Any, keep: Sequence[str], given: Mapping[str, Any]
) -> tuple[Task[Any], Iterable[Row], Sequence[str]]:
    parts = find_to_score(tables, task.data).parts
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
