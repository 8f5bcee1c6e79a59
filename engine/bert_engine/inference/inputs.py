"""The rows to predict for, from what a program gives: texts, pairs, lists of words, dicts, tables or files."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bert_engine.data.examples.cells import Column, open_columns
from bert_engine.data.files import Part
from bert_engine.data.inputs import find_to_score
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Row, Task


def rows_of(
    task: Task[Any], inputs: Any, keep: Sequence[str], given: Mapping[str, Any]
) -> tuple[Task[Any], Iterable[Row], Sequence[str]]:
    """Returns the task that suits the rows, the rows, and the names of the cells that end each: `keep`, for a table."""
    if isinstance(inputs, os.PathLike | Mapping) or hasattr(inputs, "columns") or hasattr(inputs, "with_format"):
        return _of_tables(task, table_of(inputs) if _is_columns(inputs) else inputs, keep, given)
    if isinstance(inputs, bytes) or not isinstance(inputs, Iterable):
        raise UserError(f"the input must be a list of texts or a table; got {inputs!r:.60}")
    items: list[Any] = [inputs] if isinstance(inputs, str) else getattr(inputs, "to_pylist", lambda: list(inputs))()
    if items and isinstance(items[0], Mapping):
        return _of_tables(task, table_of(items), keep, given)
    rows = [_row(item, number, takes_words=task.head == "tag") for number, item in enumerate(items)]
    if len(counts := set(map(len, rows))) > 1:
        raise UserError(f"every item must have equally many texts; some have {min(counts)} and some {max(counts)}")
    return task.with_texts(len(rows[0])) if rows else task, rows, ()


def table_of(rows: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]]) -> Any:
    """Returns a pyarrow table of a list of dicts, or of a dict of columns."""
    try:
        import pyarrow

        if not isinstance(rows, Mapping):
            rows = {key: [row.get(key) for row in rows] for key in dict.fromkeys(itertools.chain(*rows))}
        return pyarrow.table(dict(rows))
    except ImportError:
        raise UserError("a table in memory needs pyarrow; run: pip install pyarrow") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"cannot read these rows as a table, which has one type for each column: {error}") from None


def task_for(task: Task[Any], part: Part, given: Mapping[str, Any]) -> Task[Any]:
    """Returns the task that reads `part`: new texts often come under `text`, whatever the training data called them."""
    data = task.data
    if data.text_column == "text" or "data.text_column" in given or (data.pair_column or "").casefold() == "text":
        return task
    plain = data.model_copy(update={"text_column": "text"})
    columns = own, usual = Column(data, "text_column"), Column(plain, "text_column")
    table, _ = open_columns(part, data, *columns)
    if table is None or own.found_in(table) or not usual.found_in(table):
        return task
    task.report(f"{part.name} has no column {data.text_column!r}, so the texts are those of 'text'")
    return replace(task, data=plain)


def _is_columns(inputs: Any) -> bool:
    """A batch of `datasets.Dataset.map` is a mapping of lists, whereas a `DatasetDict` is one of tables."""
    if not isinstance(inputs, Mapping):
        return False
    if any(isinstance(column, str) for column in inputs.values()):
        raise UserError("a dict is read as columns, and each must be a list; put a single row into a list")
    return not all(hasattr(column, "with_format") for column in inputs.values())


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
        return (
            value if value.isascii() else value.encode(errors="replace").decode()
        )  # No tokenizer takes half an emoji.
    if value is None or str(value) in ("nan", "<NA>"):  # as pandas has an empty cell
        return ""
    raise UserError(f"item {number} of the input must be a text; got {value!r:.60}")
