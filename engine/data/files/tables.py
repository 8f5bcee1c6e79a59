"""Reads the text column of JSON Lines, CSV and Parquet files: one document a record."""

import csv
import difflib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO

from engine.data.files.finding import name_some
from engine.errors import UserError

_DELIMITERS = ",;\t|"
_HEAD_LINES = 50  # A title and notes may stand above the header.
_QUOTATION = re.compile(r'(?<![^\t])"[^"\t]+"[^"\t\n][^\t\n]*')  # Such as: "Yes," she said.


def json_lines(text: IO[str], name: str, column: str) -> Iterator[str]:
    for number, line in enumerate(text, 1):
        line = line.lstrip("\ufeff")  # Files that were joined keep their byte order marks.
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{name}, line {number}: not valid JSON ({getattr(error, 'msg', error)}); mend or remove the line. "
                "JSON Lines has one whole object a line, which `jq -c` writes"
            ) from None
        if not isinstance(record, dict):
            raise UserError(
                f"{name}, line {number}: each line must be a JSON object; got {line.strip():.40}. "
                "`jq -c '.[]'` turns a JSON array into lines"
            )
        key = column if column in record else _column_name(list(record), column, f"{name}, line {number}")
        value = record[key]
        if isinstance(value, str):
            # JSON can spell half of an emoji, which no tokenizer takes.
            yield value if value.isascii() else value.encode(errors="ignore").decode()
        elif value is not None:
            raise UserError(
                f"{name}, line {number}: {key} must be text; got {value!r:.40}. "
                "Mend the line, or set data.text_column to another field"
            )


def csv_rows(text: IO[str], name: str, column: str) -> Iterator[str]:
    csv.field_size_limit(2**31 - 1)
    # The csv module refuses a blank after a closing quote, and before Python 3.11 a NUL.
    lines = (line.replace("\0", "").rstrip(" \n").lstrip("\ufeff") + "\n" for line in text)
    head = list(islice(lines, _HEAD_LINES))
    if not "".join(head).strip():
        return
    above, delimiter = _find_header(head, name, column)
    header = _cells(head[above], delimiter)
    index = header.index(_column_name(header, column, f"{name}, line {above + 1}"))
    body: Iterator[str] = chain(head[above + 1 :], lines)
    if len(header) == 1:
        delimiter = "\t"  # With no other column, a comma can only be part of the text.
    if delimiter == "\t":
        body = map(_quote_quotations, body)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 2
    try:
        for row in rows:
            if row != header and "".join(row).strip():
                if len(row) <= index or "".join(row[len(header) :]).strip():
                    raise csv.Error(f"the header has {len(header)} fields and this row has {len(row)}")
                yield row[index]
            line = above + 2 + rows.line_num
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: {error}; put text that holds a quote, a line end or {delimiter!r} in double quotes, "
            "and write the quotes within it twice"
        ) from None


def parquet_rows(file: IO[bytes], column: str) -> Iterator[str]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{file.name}: reading Parquet needs pyarrow; run: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        key = _column_name(table.schema_arrow.names, column, file.name)
        for block in table.iter_batches(batch_size=256, columns=[key]):
            for value in block.column(0).to_pylist():
                if isinstance(value, str):
                    yield value
                elif value is not None:
                    raise UserError(
                        f"{file.name}: {key} must be text; got {block.column(0).type}. "
                        "Set data.text_column to another column"
                    )
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{file.name} is damaged or is not Parquet ({error}); copy it again") from None


def _find_header(head: list[str], name: str, column: str) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter."""
    tables = {delimiter: [_cells(line, delimiter) for line in head] for delimiter in _DELIMITERS}
    for number in range(len(head)):
        for delimiter, rows in tables.items():
            if _fold(column) in map(_fold, rows[number]) and not _is_data(rows, number, column):
                return number, delimiter
    widths = {(number, _filled(row)): row for rows in tables.values() for number, row in enumerate(rows)}
    number, width = min(widths, key=lambda place: (-min(place[1], 2), place[0], -place[1]))
    raise _no_such_column(widths[number, width], column, f"{name}, line {number + 1}")


def _is_data(rows: list[list[str]], number: int, column: str) -> bool:
    """Whether a row that holds the column's name is a record, say of type "text", below a header that lacks it."""
    row = rows[number]
    if number == 0 or _filled(rows[number - 1]) < max(_filled(row), 2):
        return False
    # Two cells above two may also be a title with a comma in it.
    return _filled(row) > 2 or any(other != row and _fold(column) in map(_fold, other) for other in rows)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _quote_quotations(line: str) -> str:
    """Tab-separated files are often written with no quoting, so that a text may begin with a quotation."""
    return _QUOTATION.sub(lambda field: '"' + field[0].replace('"', '""') + '"', line) if '"' in line else line


def _column_name(names: Sequence[str], column: str, where: str) -> str:
    """The one of `names` that means `column`, whatever its letter case."""
    matches = [name for name in names if name == column] or [name for name in names if _fold(name) == _fold(column)]
    if not matches:
        raise _no_such_column(names, column, where)
    if len(matches) > 1:
        raise UserError(f"{where}: {len(matches)} columns are called {column!r}; rename all but one")
    return matches[0]


def _no_such_column(names: Sequence[str], column: str, where: str) -> UserError:
    close = difflib.get_close_matches(column, names, n=1)
    return UserError(
        f"{where}: no column {column!r} among {name_some([f'{name!r:.40}' for name in names], 20) or 'none'}; "
        f"set data.text_column to the one with the text{f' (is it {close[0]}?)' if close else ''}"
    )


def _fold(name: str) -> str:
    return name.strip().casefold()
