"""A table of any format, as a stream of records with named columns."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bert_engine.support.errors import UserError, printable

# For each key of the config, the column that it names: {"data.text_column": "text"}.
Wanted = Mapping[str, str]


class Record(NamedTuple):
    table: "Table"
    number: int  # of its first line, or of its row where the format has no lines; from 1
    values: tuple[Any, ...]  # text from a CSV; any value, or None, from the other formats

    @property
    def place(self) -> str:
        return f"{self.table.name}, {self.table.unit} {self.number}"


class Table(ABC):
    name: str
    format: str
    unit = "line"
    columns: list[str]  # Empty for an empty file.

    @abstractmethod
    def records(self, wanted: Wanted, strict: bool = False) -> Iterator[Record]:
        """The wanted values of each record. A JSON record may lack a key that others have, unless `strict`."""

    def class_names(self, column: str) -> list[str] | None:
        """What the numbers in a column stand for, where a Hugging Face data set says so."""
        return None


def find_column(names: Sequence[str], column: str, key: str, where: str) -> str:
    """The one of `names` that means `column`, whatever its letter case."""
    matches = [name for name in names if name == column] or [name for name in names if fold(name) == fold(column)]
    if len(matches) > 1:
        raise UserError(f"{where}: {len(matches)} columns are called {column!r}; rename all but one")
    if not matches:
        close = difflib.get_close_matches(column, names, n=1)
        raise UserError(
            f"{where}: no column {column!r} among {name_some([f'{name!r:.40}' for name in names], 20) or 'none'}; "
            f"set {key} to the one that is meant{f' (is it {close[0]}?)' if close else ''}"
        )
    return matches[0]


def fold(name: str) -> str:
    return name.strip().casefold()


def name_some(names: Sequence[object], limit: int = 8) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(printable, names[:limit])) + rest
