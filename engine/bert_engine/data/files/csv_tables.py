"""Tables with commas, semicolons, tabs or bars, as spreadsheets, libraries and scripts write them."""

import csv
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice

from bert_engine.data.files.parts import File
from bert_engine.data.files.quoting import CsvRule, is_quoted
from bert_engine.data.files.records import Record, Table, Wanted, find_column, fold
from bert_engine.support.errors import UserError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # With no other column, a comma can only be part of the text.
_HEAD_LINES = 50  # A title and notes may stand above the header.


class CsvTable(Table):
    format = "CSV"

    def __init__(self, file: File, expected: Collection[str], quoting: CsvRule, keep_blank: bool) -> None:
        """The header is the first line with one of the `expected` columns."""
        csv.field_size_limit(2**31 - 1)
        self.name, self._file, self._quoting = file.name, file, quoting
        self._keep_blank = keep_blank
        self._above = next((number - 1 for number, line in file.lines() if line.strip()), 0)
        head = list(islice(self._lines(self._above), _HEAD_LINES)) or [""]
        above, self._delimiter = _find_header(head, set(map(fold, expected)))
        self._above += above
        self._header = head[above]
        self.columns = _cells(self._header, self._delimiter) if self._header.strip() else []
        if len(self.columns) == 1:
            self._delimiter = "\t" if file.suffix == ".tsv" or quoting == "lenient" else _NO_DELIMITER

    def records(self, wanted: Wanted, strict: bool = False) -> Iterator[Record]:
        if not self.columns:
            return
        where, width = f"{self.name}, line {self._above + 1}", len(self.columns)
        places = [self.columns.index(find_column(self.columns, name, key, where)) for key, name in wanted.items()]
        # Where nothing need be quoted, a short row may be the half of a text with a line end.
        least = width if self._delimiter == "\t" and self._quoting == "auto" else max(places, default=0) + 1
        keep_blank = self._keep_blank or width == 1
        empty: list[int] = []
        for number, row in self._rows():
            if not row and width == 1:
                empty.append(number)  # An empty text, unless only such lines follow.
            elif row != self.columns and ("".join(row).strip() or (len(row) == width and keep_blank)):
                if self._quoting == "lenient" and not "".join(row[width:]).strip():
                    del row[width:]
                if not least <= len(row) <= width:
                    raise self._broken(number, f"the header has {width} fields and this row has {len(row)}")
                yield from (Record(self, earlier, ("",) * len(places)) for earlier in empty)
                empty.clear()
                row += [""] * (width - len(row))
                yield Record(self, number, tuple([row[place] for place in places]))

    @cached_property
    def _quoted(self) -> bool:
        if self._quoting != "auto" or '"' in self._header:
            return self._quoting != "none"
        body = enumerate(self._lines(self._above + 1), self._above + 2)
        return is_quoted(body, self.name, self._delimiter, len(self.columns))

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        first = number = self._above + 2
        quoting = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        lines = self._lines(self._above + 1)
        if self._quoted and self._delimiter in ("\t", _NO_DELIMITER):
            lines = (_quote_quotations(line, self._delimiter) if '"' in line else line for line in lines)
        rows = csv.reader(lines, delimiter=self._delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
        try:
            for row in rows:
                yield number, row
                number = first + rows.line_num
        except csv.Error as error:
            raise self._broken(number, str(error).replace(_NO_DELIMITER, ",")) from None

    def _lines(self, skipped: int) -> Iterator[str]:
        """The csv module refuses a blank after a closing quote, and before Python 3.11 a NUL."""
        return (line.replace("\0", "").rstrip(" ") + "\n" for _, line in islice(self._file.lines(), skipped, None))

    def _broken(self, number: int, fault: str) -> UserError:
        delimiter = "," if self._delimiter == _NO_DELIMITER else self._delimiter
        return UserError(
            f"{self.name}, line {number}: {fault}; put text that holds a quote, a line end or {delimiter!r} in double "
            "quotes, and write the quotes within it twice. If the file is right as it is, set data.quoting to double "
            "(it has such quotes) or to none (each line is a row)"
        )


def _find_header(head: list[str], expected: set[str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter. Without an expected column, the likeliest."""
    tables = {delimiter: [_cells(line, delimiter) for line in head] for delimiter in _DELIMITERS}
    for number in range(len(head)):
        fitting = [
            delimiter
            for delimiter, rows in tables.items()
            if _names(rows[number], expected) and not _is_data(rows, number, expected)
        ]
        if fitting:
            return number, max(fitting, key=lambda delimiter: len(tables[delimiter][number]))
    widths = {(number, sign): _filled(row) for sign, rows in tables.items() for number, row in enumerate(rows)}
    return min(widths, key=lambda place: (-min(widths[place], 2), place[0], -widths[place]))


def _is_data(rows: list[list[str]], number: int, expected: set[str]) -> bool:
    """Whether a row that holds a column's name is a record, say of type "text", below a header that lacks it."""
    row = rows[number]
    if number == 0 or _filled(rows[number - 1]) < max(_filled(row), 2):
        return False
    # Two cells above two may also be a title with a comma in it.
    return _filled(row) > 2 or any(other != row and _names(other, expected) for other in rows)


def _names(row: list[str], expected: set[str]) -> bool:
    return not expected.isdisjoint(map(fold, row))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _quote_quotations(line: str, delimiter: str) -> str:
    """A text such as `"Yes," she said.` cannot be a quoted field, so it is meant as it stands."""
    quotation = f'(?<![^{delimiter}])"[^"{delimiter}]+"[^"{delimiter}\n][^{delimiter}\n]*'
    return re.sub(quotation, lambda field: '"' + field[0].replace('"', '""') + '"', line)
