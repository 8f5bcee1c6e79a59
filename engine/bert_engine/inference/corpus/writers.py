"""Writes predictions as text or as an array. Any thread may `encode` a chunk, and one writes them in order."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import orjson

from bert_engine.tasks.answers import Answer, Answers, ByName, Chosen, Kept, Plain, as_list

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NOT_FINITE = {"NaN": None, "Infinity": "Infinity", "-Infinity": "-Infinity"}
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Writer(ABC):
    """One object writes one file."""

    @abstractmethod
    def encode(self, answers: Answers) -> Any: ...

    def begin(self, file: IO[bytes], example: Answers, stack: ExitStack) -> None:  # noqa: B027
        """Writes what precedes the rows. `example` has the columns that they will have, and `stack` ends the file."""

    def write(self, file: IO[bytes], encoded: Any) -> None:
        file.write(encoded)


class JsonLinesWriter(Writer):
    def encode(self, answers: Answers) -> bytes:
        fields, optional = [], False
        for name, column in answers.items():
            key, cells = json.dumps(name).encode() + b": ", _as_json(column)
            if isinstance(column, Plain) and None in column.values:
                optional = True
                fields.append([b"" if cell == b"null" else key + cell for cell in cells])
            else:
                fields.append([key + cell for cell in cells])
        rows = zip(*fields, strict=True)
        lines = list(map(b", ".join, (filter(None, row) for row in rows) if optional else rows))
        return b"{" + b"}\n{".join(lines) + b"}\n" if lines else b""


class CsvWriter(Writer):
    """Each of `ByName`'s numbers has a column. A list is written as in JSON."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter

    def begin(self, file: IO[bytes], example: Answers, stack: ExitStack) -> None:
        names: list[str] = []
        for name, column in example.items():
            names += [f"{name}.{label}" for label in column.names] if isinstance(column, ByName) else [name]
        file.write(self._lines([[as_text(name) for name in names]]))

    def encode(self, answers: Answers) -> bytes:
        columns: list[Sequence[Any]] = []
        for column in answers.values():
            if isinstance(column, ByName):
                numbers, width = _numbers(column.values.ravel()).decode().split(","), len(column.names)
                columns += [numbers[start::width] for start in range(width)]
            elif isinstance(column, np.ndarray):
                columns.append([cell.decode() for cell in _as_json(column)])
            elif isinstance(column, Chosen):
                columns.append(as_list(column._replace(names=[as_text(name) for name in column.names])))
            else:
                columns.append([as_text(value) for value in column.values])
        return self._lines(zip(*columns, strict=True))

    def _lines(self, rows: Any) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter).writerows(rows)
        return text.getvalue().encode(errors="backslashreplace")


class ArrayWriter(Writer):
    """The header is written again at the end. numpy pads it, so that any number of rows takes the same room."""

    def begin(self, file: IO[bytes], example: Answers, stack: ExitStack) -> None:
        self._rows, width = 0, self.encode(example).shape[1]

        def write_header() -> None:
            file.seek(0)
            header = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, width)}
            np.lib.format.write_array_header_1_0(file, header)

        write_header()
        stack.callback(write_header)

    def encode(self, answers: Answers) -> np.ndarray:
        return np.ascontiguousarray(answers["embedding"], "<f4")

    def write(self, file: IO[bytes], encoded: np.ndarray) -> None:
        file.write(encoded.data)
        self._rows += len(encoded)


def as_text(value: Any) -> str:
    """Returns a table's cell. A text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if value is None or (isinstance(value, float) and value != value):
        return ""
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _numbers(values: np.ndarray) -> bytes:
    return orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]


def _as_json(column: Answer) -> Sequence[bytes]:
    if isinstance(column, Chosen):
        names = [json.dumps(name).encode() for name in column.names]
        return [names[index] for index in column.ids.tolist()]
    if isinstance(column, Plain | Kept):
        return list(_cells_as_json(column.values))
    if isinstance(column, ByName):
        row = ", ".join(f"{json.dumps(name).replace('%', '%%')}: %s" for name in column.names)
        numbers = tuple(_numbers(column.values.ravel()).split(b","))
        return ((f"{{{row}}}\n".encode() * len(column.values)) % numbers).splitlines()
    return _numbers(column).replace(b"],[", b"]\n[").splitlines() if column.ndim > 1 else _numbers(column).split(b",")


def _cells_as_json(values: Sequence[Any]) -> Iterator[bytes]:
    """JSON has no such numbers, so NaN becomes null, and an infinity a text that `float` reads."""
    encode = json.JSONEncoder(default=str, allow_nan=False).encode
    for value in values:
        if type(value) is float and value != value:  # A column may be full of these, and an exception is slow.
            value = None
        try:
            yield b"%d" % value if type(value) is int else encode(value).encode()
        except ValueError:
            yield encode(json.loads(json.dumps(value, default=str), parse_constant=_NOT_FINITE.get)).encode()
