"""A table of any format, as a stream of records with named columns."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from bert_engine.support.errors import UserError, printable

# For each key of the config, the column that it names: {"data.text_column": "text"}.
Wanted = Mapping[str, str]

_BATCH_CHARS = 1 << 22


class Record(NamedTuple):
    table: "Table"
    number: int  # of its first line, or of its row where the format has no lines; from 1
    values: tuple[Any, ...]  # text from a CSV; any value, or None, from the other formats

    @property
    def place(self) -> str:
        return self.table.place(self.number)


class RecordBatch(NamedTuple):
    table: "Table"
    numbers: Sequence[int]  # of each record, for `table.place`
    columns: list[Any]  # one for each wanted key: a pyarrow.Array from Parquet and Arrow, and else a list


class Table(ABC):
    name: str
    format: str
    unit = "line"
    has_header = True  # Without one, the columns are called "1", "2" and so on.
    columns: list[str]  # Empty for an empty file.

    @abstractmethod
    def records(self, wanted: Wanted, optional: Collection[str] = ()) -> Iterator[Record]:
        """Yields the wanted values of each record. A JSON record may lack only the `optional` keys of `wanted`."""

    def batches(self, wanted: Wanted, rows: int, optional: Collection[str] = ()) -> Iterator[RecordBatch]:
        """Yields the same values by column, for at most `rows` records at a time, and fewer where texts are long."""
        records = self.records(wanted, optional)
        while batch := list(_within_size(islice(records, rows))):
            _, numbers, values = zip(*batch, strict=True)
            yield RecordBatch(self, numbers, [list(column) for column in zip(*values, strict=True)])

    def all_columns(self) -> list[str]:
        """Returns `columns`, and the keys that only later JSON records have. That takes a pass over such a file."""
        return self.columns

    def class_names(self, column: str) -> list[str] | None:
        """Returns what the numbers in a column stand for, where a Hugging Face data set says so."""
        return None

    def find(self, column: str, key: str) -> str:
        """Returns the table's own spelling of `column`, or raises an error that names the config's `key`."""
        return find_column(self.columns, column, key, self.name)

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def _within_size(records: Iterator[Record]) -> Iterator[Record]:
    size = 0
    for record in records:
        yield record
        for value in record.values:
            size += len(value) if type(value) is str else 0
        if size > _BATCH_CHARS:
            return


def find_column(names: Sequence[str], column: str, key: str, where: str, advice: str = "") -> str:
    """Returns the one of `names` that means `column`, whatever its letter case."""
    matches = [name for name in names if name == column] or [name for name in names if fold(name) == fold(column)]
    if len(matches) > 1:
        raise UserError(f"{where}: {len(matches)} columns are called {column!r}; rename all but one")
    if not matches:
        close = difflib.get_close_matches(column, [name[:100] for name in names], n=1)
        raise UserError(
            f"{where}: no column {column!r} among {name_some([f'{name!r:.40}' for name in names], 20) or 'none'}; "
            f"set {key} to the one that is meant{f' (is it {close[0]}?)' if close else ''}{advice}"
        )
    return matches[0]


def fold(name: str) -> str:
    return name.strip().casefold()


def name_some(names: Sequence[object], limit: int = 8) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(printable, names[:limit])) + rest
