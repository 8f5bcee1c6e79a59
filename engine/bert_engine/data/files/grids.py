"""What CSV files and workbooks have in common: rows of cells, below a header or with numbered columns."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from bert_engine.data.files.records import Table, find_column, fold
from bert_engine.support.errors import UserError

K = TypeVar("K")
Rows = Sequence[Sequence[str]]

HEAD_ROWS = 50  # A title and notes may stand above the header.
_SAMPLE_ROWS = 1000
_USUAL_NAMES = re.compile(r"id|text|sentence\d?|labels?|category|class|query|question|answer|anchor|positive|negative")
_WORDS = re.compile(r"[^\W\d]\W*\s+\W*\w|[^\x00-\u0dff]{4}")  # Two words, or a stretch of a script without spaces.


class GridTable(Table):
    _header_number: int  # of the header's line or row, or of the first record's where there is no header

    def _name_columns(self, first_row: Sequence[str], has_header: bool) -> None:
        """A column without a name, such as the index that pandas writes, gets the name that pandas would give it."""
        self.has_header = has_header
        if has_header:
            self.columns = [name if name.strip() else f"Unnamed: {place}" for place, name in enumerate(first_row)]
            return
        self.columns = [str(number) for number in range(1, len(first_row) + 1)]
        if sum(bool(_USUAL_NAMES.fullmatch(name)) for name in set(map(fold, first_row))) > 1:
            raise UserError(f"{self.place(self._header_number)}: this is a header, but data.header is false")

    def find(self, column: str, key: str) -> str:
        advice = f". If the file has no header, set data.header=false and give numbers from 1, as in {key}=1"
        if not self.has_header:
            advice = ". If its columns were not told apart, set data.delimiter" * (len(self.columns) == 1)
        return find_column(self.columns, column, key, self.place(self._header_number), advice)


def text_columns(table: Table) -> list[str]:
    """Returns the columns of prose. Unlike ids, its cells have several words, and unlike labels they seldom repeat."""
    sample = [record.values for record in islice(table.records({name: name for name in table.columns}), _SAMPLE_ROWS)]
    phrases = [
        [cell for cell in cells if isinstance(cell, str) and _WORDS.search(cell[:200])]
        for cells in zip(*sample, strict=True)
    ]
    found = {
        name: len(set(cells))
        for name, cells in zip(table.columns, phrases, strict=False)
        if 2 * len(cells) > len(sample)
    }
    return [name for name, distinct in found.items() if 4 * distinct > max(found.values())]


def find_header(readings: Mapping[K, Rows], expected: Collection[str]) -> tuple[int, K]:
    """Takes a table's first rows in each way to split them. Returns the number above the header, and the best way.

    The header is the first row with an `expected` column, and failing that, the first with several cells.
    """
    for number in range(max(map(len, readings.values()))):
        fitting = [way for way, rows in readings.items() if is_header(rows, number, expected)]
        if fitting:
            return number, max(fitting, key=lambda way: len(readings[way][number]))
    widths = {(number, way): filled(row) for way, rows in readings.items() for number, row in enumerate(rows)}
    return min(widths, key=lambda place: (-min(widths[place], 2), place[0], -widths[place]))


def is_header(rows: Rows, number: int, expected: Collection[str]) -> bool:
    """A row that holds a column's name may also be a record, say of type "text", below a header that lacks it."""
    row = rows[number]
    if not _names(row, expected):
        return False
    if number == 0 or filled(rows[number - 1]) < max(filled(row), 2):
        return True
    # Two cells above two may also be a title with a comma in it.
    return filled(row) <= 2 and not any(other != row and _names(other, expected) for other in rows)


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _names(row: Sequence[str], expected: Collection[str]) -> bool:
    """A label of 1 is not the name of column 1, unless the whole row is numbers, as pandas writes for no names."""
    cells = [fold(cell) for cell in row if cell.strip()]
    return any(
        name in cells and (not name.isdecimal() or all(map(str.isdecimal, cells))) for name in map(fold, expected)
    )
