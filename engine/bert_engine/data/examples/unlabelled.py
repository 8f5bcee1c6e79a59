"""The rows to predict for. They are read by column, since a GPU leaves a few microseconds for each."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.cells import Column, as_list, as_text, open_columns, refuse_unused, require_table
from bert_engine.data.files import File, Part, Record, Table
from bert_engine.data.files.records import RecordBatch, find_column

_ROWS_AT_ONCE = 512


def cells_to_predict(
    part: Part,
    data: ReadingConfig,
    columns: Sequence[Column],
    keep: Sequence[str] = (),
    lists: bool = False,
    refused: Mapping[str, str] | None = None,
) -> Iterator[Sequence[Any]]:
    """Yields the texts of every row, the empty ones too, and then its cells under `keep` as they are.

    Plain text has one text a line. With `lists`, a text may be a list of words. `refused` is as in
    `Reader.records`.
    """
    found, wanted = open_columns(part, data, *columns, keep_blank=True)
    if found is None and len(columns) == 1 and isinstance(part, File) and not keep:
        return itertools.chain.from_iterable(zip(lines) for _, lines in part.blocks())
    table = require_table(found, part)
    refuse_unused(table, table.columns, refused or {}, data.ignore_columns)
    kept = kept_columns(table, keep)

    def rows_of(batch: RecordBatch) -> Iterator[Sequence[Any]]:
        cells = [column if isinstance(column, list) else column.to_pylist() for column in batch.columns]
        texts = [texts_of(batch, own, key, lists) for own, key in zip(cells, wanted, strict=False)]
        return zip(*texts, *cells[len(wanted) :], strict=True)

    return itertools.chain.from_iterable(map(rows_of, table.batches(wanted | kept, _ROWS_AT_ONCE, optional=kept)))


def kept_columns(table: Table, keep: Sequence[str]) -> dict[str, str]:
    """Returns what to ask of the table for `keep`. A JSON record may lack such a column, but not all of them."""
    kept = {f"data.keep_columns[{index}]": name for index, name in enumerate(keep)}
    if table.columns and not set(keep) <= set(table.columns):
        present = table.all_columns()
        for key, name in kept.items():
            find_column(present, name, key, table.name)
    return kept


def texts_of(batch: RecordBatch, cells: list[Any], key: str, lists: bool = False) -> list[Any]:
    if not lists and _are_clean(cells):
        return cells
    texts: list[Any] = []
    for number, cell in zip(batch.numbers, cells, strict=True):
        record, words = Record(batch.table, number, ()), as_list(cell, quoted=True) if lists else None
        texts.append(as_text(cell, record, key) if words is None else [as_text(word, record, key) for word in words])
    return texts


def _are_clean(cells: list[Any]) -> bool:
    """Whether all are texts, none with half of an emoji."""
    try:
        "".join(itertools.filterfalse(str.isascii, cells)).encode("utf-16")
    except (TypeError, UnicodeError):
        return False
    return True
