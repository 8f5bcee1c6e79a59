"""A table of any format, as a stream of records with named columns."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from bert_engine.support.errors import UserError, printable

# For each key of the config, the column that it names: {"data.text_column": "text"}.
Wanted = Mapping[str, str]

JOIN = " + "  # between the names of columns that are read as one text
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

    def records(self, wanted: Wanted, optional: Collection[str] = ()) -> Iterator[Record]:
        """Yields the wanted values of each record. A JSON record may lack only the `optional` keys of `wanted`.

        A column such as "title + body" is the texts of those columns, with a space between.
        """
        if not any(map(self._is_joined, wanted.values())):
            return self._records(wanted, optional)
        groups = [
            {f"{key}[{index}]": name for index, name in enumerate(column.split(JOIN))}
            if self._is_joined(column)
            else {key: column}
            for key, column in wanted.items()
        ]
        parts = {key: column for group in groups for key, column in group.items()}
        return (_joined(record, groups) for record in self._records(parts, optional))

    @abstractmethod
    def _records(self, wanted: Wanted, optional: Collection[str]) -> Iterator[Record]:
        """Does the same for columns that the table has."""

    def _is_joined(self, column: str) -> bool:
        return JOIN in column and fold(column) not in map(fold, self.columns)

    def sources_of(self, column: str) -> list[str]:
        """Returns the table's own columns that `column` stands for, or nothing if it lacks one of them."""
        own = {fold(name): name for name in self.columns}
        names = list(map(fold, column.split(JOIN) if self._is_joined(column) else [column]))
        return [own[name] for name in names] if all(name in own for name in names) else []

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

    def arrow_type(self, column: str) -> Any:
        """Returns the column's pyarrow type, or None where the format declares none."""
        return None

    def find(self, column: str, key: str) -> str:
        """Returns the table's own spelling of `column`, or raises an error that names the config's `key`."""
        return find_column(self.columns, column, key, self.name)

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def _joined(record: Record, groups: Sequence[Wanted]) -> Record:
    cells, values = iter(record.values), []
    for group in groups:
        own = list(islice(cells, len(group)))
        if len(own) > 1 and any(isinstance(cell, list | dict | bytes) for cell in own):
            raise UserError(
                f"{record.place}: only texts can be joined; {name_some(list(group.values()))} hold {own!r:.60}"
            )
        texts = (str(cell) for cell in own if cell is not None and cell == cell)  # NaN is pandas' word for nothing.
        values.append(own[0] if len(own) == 1 else " ".join(filter(str.strip, texts)))
    return record._replace(values=tuple(values))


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
            f"{where}: no column {column!r} among {name_some([repr(name[:40]) for name in names], 20) or 'none'}; "
            f"set {key} to the one that is meant{f' (is it {close[0]}?)' if close else ''}{advice}"
        )
    return matches[0]


def fold(name: str) -> str:
    return name.strip().casefold()


def name_some(names: Sequence[object], limit: int = 8) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(printable, names[:limit])) + rest
