"""Tables with commas, semicolons, tabs or bars, as spreadsheets, libraries and scripts write them."""

import csv
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice

from bert_engine.data.files.delimiters import DELIMITERS, find_delimiter, split_line, usual_width
from bert_engine.data.files.dialect import MAX_CHARS, Dialect, too_long
from bert_engine.data.files.grids import HEAD_ROWS, GridTable, find_header
from bert_engine.data.files.parts import File
from bert_engine.data.files.quoting import is_quoted
from bert_engine.data.files.records import Record, Wanted
from bert_engine.support.errors import UserError

_NO_DELIMITER = "\x1f"  # With no other column, a comma can only be part of the text.
_NO_COINCIDENCE = 2  # So many rows with one field more than the header, all alike, were written that way.
_ROW_NAME = re.compile(r'"\d+"|\d+\t')


class CsvTable(GridTable):
    format = "CSV"
    _ends_in_delimiter = False

    def __init__(self, file: File, expected: Collection[str], dialect: Dialect, keep_blank: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARS))  # The setting is the whole process's.
        self.name, self._file, self._quoting, self._keep_blank = file.name, file, dialect.quoting, keep_blank
        blank = next((number - 1 for number, line in file.lines() if line.strip()), 0)
        head = list(islice(self._lines(blank), HEAD_ROWS)) or [""]
        above, self._delimiter = (_below_header if dialect.header else _without_header)(head, file, expected, dialect)
        self._header_number = blank + above + 1
        self._first = head[above]
        self._first_row = split_line(self._first, self._delimiter) if self._first.strip() else []
        if self._first_row and not dialect.header:
            width = usual_width(head[above:], self._delimiter)[1]
            self._first_row = (self._first_row + [""] * width)[:width]
        self._name_columns(self._first_row, dialect.header)
        if dialect.header:
            self._name_surplus_column([line for line in head[above + 1 :] if line.strip()])
        if len(self.columns) == 1 and dialect.header and not dialect.delimiter:
            self._delimiter = "\t" if file.suffix == ".tsv" else _NO_DELIMITER

    def _records(self, wanted: Wanted, optional: Collection[str]) -> Iterator[Record]:
        if not self.columns:
            return
        width = len(self.columns)
        places = [self.columns.index(self.find(name, key)) for key, name in wanted.items()]
        # Where nothing need be quoted, a short row may be the half of a text with a line end.
        least = width if self._delimiter == "\t" and self._quoting == "auto" else max(places, default=0) + 1
        keep_blank = self._keep_blank or width == 1
        # Files that were joined repeat their header. Where each row needs a result, a lone cell is a text.
        header = self._first_row if self.has_header and not (width == 1 and self._keep_blank) else None
        empty: list[int] = []
        for number, row in self._rows():
            if not row and width == 1:
                empty.append(number)  # An empty text, unless only such lines follow.
            elif row != header and ("".join(row).strip() or (len(row) == width and keep_blank)):
                if len(row) != width or self._ends_in_delimiter:
                    row = self._fit(number, row, least)
                if empty:
                    yield from (Record(self, earlier, ("",) * len(places)) for earlier in empty)
                    empty.clear()
                yield Record(self, number, tuple([row[place] for place in places]))

    def _name_surplus_column(self, lines: list[str]) -> None:
        """R starts each row with a name that the header lacks, and some exports end each row with a delimiter."""
        rows, width = list(csv.reader(lines, delimiter=self._delimiter))[:-1], len(self.columns)  # The last may be cut.
        if len(rows) < _NO_COINCIDENCE or width < 2 or any(len(row) != width + 1 for row in rows):
            return
        if not any(row[-1] for row in rows):
            self._ends_in_delimiter = True
        elif _ROW_NAME.match(lines[0]) and all(row[0].isdecimal() for row in rows):
            self.columns.insert(0, "Unnamed: 0")

    def _fit(self, number: int, row: list[str], least: int) -> list[str]:
        """Returns a row with the table's number of fields."""
        width = len(self.columns)
        if self._ends_in_delimiter and row[width:] == [""]:
            return row
        if not least <= len(row) <= width:
            others = "the header has" if self.has_header else "the other rows have"
            raise self._broken(number, f"{others} {width} fields and this row has {len(row)}")
        return row + [""] * (width - len(row))

    @cached_property
    def _quoted(self) -> bool:
        if self._quoting != "auto" or (self.has_header and '"' in self._first):
            return self._quoting != "none"
        body = enumerate(self._lines(self._body_start - 1), self._body_start)
        return is_quoted(body, self.name, self._delimiter, len(self.columns) + self._ends_in_delimiter)

    @property
    def _body_start(self) -> int:
        return self._header_number + self.has_header

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        first = number = self._body_start
        quoting = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        lines = self._lines(first - 1)
        if self._quoted and self._delimiter in ("\t", _NO_DELIMITER):
            lines = (_quote_quotations(line, self._delimiter) if '"' in line else line for line in lines)
        rows = csv.reader(lines, delimiter=self._delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
        try:
            for row in rows:
                yield number, row
                number = first + rows.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(self.place(number), "quoted cell") from None
            raise self._broken(number, str(error).replace(_NO_DELIMITER, ",")) from None

    def _lines(self, skipped: int) -> Iterator[str]:
        """The csv module refuses a blank after a closing quote, and before Python 3.11 a NUL."""
        return (line.replace("\0", "").rstrip(" ") + "\n" for _, line in islice(self._file.lines(), skipped, None))

    def _broken(self, number: int, fault: str) -> UserError:
        delimiter = "," if self._delimiter == _NO_DELIMITER else self._delimiter
        return UserError(
            f"{self.place(number)}: {fault}; put text that holds a quote, a line end or {delimiter!r} in double "
            "quotes, and write the quotes within it twice. If the file is right as it is, set data.quoting to double "
            "(it has such quotes) or to none (each line is a row)"
        )


def _below_header(head: list[str], file: File, expected: Collection[str], dialect: Dialect) -> tuple[int, str]:
    """Returns the number of lines above the header, and the delimiter."""
    has_tabs = file.suffix == ".tsv" and all("\t" in line for line in head[:2])
    signs = dialect.delimiter or ("\t" if has_tabs else DELIMITERS)
    return find_header({sign: [split_line(line, sign) for line in head] for sign in signs}, expected)


def _without_header(head: list[str], file: File, _: Collection[str], dialect: Dialect) -> tuple[int, str]:
    """Returns the number of lines above the first row, and the delimiter."""
    if hint := re.fullmatch(r"sep=(.)\n", head[0]):  # Excel's
        head.append("")
        return 1, dialect.delimiter or hint[1]
    return 0, dialect.delimiter or find_delimiter(head, file.name, "\t" if file.suffix == ".tsv" else ",")


def _quote_quotations(line: str, delimiter: str) -> str:
    """A text such as `"Yes," she said.` cannot be a quoted field, so it is meant as it stands."""
    quotation = f'(?<![^{delimiter}])"[^"{delimiter}]+"[^"{delimiter}\n][^{delimiter}\n]*'
    return re.sub(quotation, lambda field: '"' + field[0].replace('"', '""') + '"', line)
