"""A sheet of an Excel or OpenDocument workbook, through python-calamine."""

import datetime
import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bert_engine.data.files.decoding import unpack
from bert_engine.data.files.dialect import Dialect
from bert_engine.data.files.grids import HEAD_ROWS, GridTable, filled, find_header, is_header
from bert_engine.data.files.parts import File
from bert_engine.data.files.records import Record, Wanted, fold, name_some
from bert_engine.support.errors import UserError

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_MAX_CELLS = 20_000_000  # A sheet is held in memory whole, with its empty cells.


class WorkbookTable(GridTable):
    """Cells keep their types, but that a whole number is an int, a date is text, and an empty cell is ""."""

    format, unit = "workbook", "row"

    def __init__(self, file: File, expected: Collection[str], dialect: Dialect, keep_blank: bool) -> None:
        self._file, self._keep_blank = file, keep_blank
        with self._open() as book:
            heads = {name: _head(book, name, file.name) for name in _sheet_names(book, dialect.sheet, file.name)}
        self._sheet = _choose(heads, expected if dialect.header else (), file.name)
        self.name = f"{file.name}, sheet {self._sheet!r}"
        head = heads[self._sheet] or [[]]
        first = next((number for number, row in enumerate(head) if filled(row)), 0)
        above = first + (find_header({"": head[first:]}, expected)[0] if dialect.header else 0)
        self._header_number = above + 1
        self._name_columns(head[above], dialect.header)
        self._margin = min(map(_blanks_at_start, head[above:])) if dialect.header else 0  # empty columns at the left
        del self.columns[: self._margin]

    def _records(self, wanted: Wanted, optional: Collection[str]) -> Iterator[Record]:
        if not self.columns:
            return
        places = [self._margin + self.columns.index(self.find(name, key)) for key, name in wanted.items()]
        with self._open() as book:
            rows = _rows(book, self._sheet)
        start = self._header_number - (not self.has_header)
        header = rows[start - 1] if self.has_header and len(self.columns) > 1 else None
        for number, row in enumerate(rows[start:], start + 1):
            if row != header and (self._keep_blank or any(str(cell).strip() for cell in row)):
                yield Record(self, number, tuple([self._value(row[place], number) for place in places]))

    def _value(self, cell: Any, number: int) -> Any:
        if type(cell).__name__ == "CellError":
            raise UserError(
                f"{self.place(number)}: a cell holds the error {cell.value}, as when a text that starts with = or - "
                "was taken for a formula; mend the cell"
            )
        return _plain(cell)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import python_calamine

        with self._file.open() as file:
            try:
                with python_calamine.load_workbook(io.BytesIO(unpack(file).read())) as book:
                    yield book
            except UserError:
                raise
            except python_calamine.PasswordError:
                raise UserError(f"{self._file.name} has a password; save a copy without one") from None
            except Exception as error:  # calamine's, and those of each decompressor.
                raise UserError(f"{self._file.name} is damaged or is no workbook ({error}); save it again") from error


def _sheet_names(book: Any, asked: str | None, file: str) -> list[str]:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if asked is None:
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if names := [sheet.name for sheet in sheets if fold(sheet.name) == fold(asked)]:
        return names
    raise UserError(f"{file} has no sheet {asked!r}; set data.sheet to one of {name_some(book.sheet_names)}")


def _choose(heads: dict[str, list[list[str]]], expected: Collection[str], file: str) -> str:
    """Returns the only sheet that has an expected column, or the only one that has any cells."""
    used = [name for name, rows in heads.items() if any(map(filled, rows))]
    named = [name for name in used if any(is_header(heads[name], row, expected) for row in range(len(heads[name])))]
    fitting = named or used or list(heads)[:1]
    if len(fitting) != 1:
        raise UserError(f"{file} has the sheets {name_some(fitting) or '(all hidden)'}; set data.sheet to one of them")
    return fitting[0]


def _head(book: Any, name: str, file: str) -> list[list[str]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > _MAX_CELLS:
        raise UserError(
            f"{file}: sheet {name!r} reaches to row {last_row + 1:,} and column {last_column + 1:,}, and the limit is "
            f"{_MAX_CELLS:,} cells; clear the stray ones, or save it as a CSV"
        )
    return [[str(_plain(cell)) for cell in row] for row in sheet.to_python(skip_empty_area=False, nrows=HEAD_ROWS)]


def _rows(book: Any, name: str) -> list[list[Any]]:
    """A cell that is merged down over several rows, as a label may be, counts for each of them."""
    from python_calamine import MergedCellsNotSupported

    sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            for row in rows[top + 1 : bottom + 1]:
                row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _plain(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return str(cell) if isinstance(cell, datetime.date | datetime.time | datetime.timedelta) else cell


def _blanks_at_start(row: list[str]) -> int:
    return next((place for place, cell in enumerate(row) if cell.strip()), len(row))
