"""JSON Lines, and JSON files that hold a list of records or a table as pandas writes it."""

import json
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import orjson

from bert_engine.data.files.dialect import MAX_CHARS, too_long
from bert_engine.data.files.json_shapes import are_objects, records_in
from bert_engine.data.files.parts import File
from bert_engine.data.files.records import Record, RecordBatch, Table, Wanted, find_column, fold
from bert_engine.support.errors import UserError, first_line

_HEAD_RECORDS = 100  # These name the columns.
_decoder = json.JSONDecoder(strict=False)


class JsonLines(Table):
    format = "JSON Lines"

    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file

    @cached_property
    def columns(self) -> list[str]:  # type: ignore[override]
        return list(dict.fromkeys(key for _, record in islice(self._objects({}), _HEAD_RECORDS) for key in record))

    def all_columns(self) -> list[str]:
        self.columns = list(dict.fromkeys(key for _, record in self._objects({}) for key in record))
        return self.columns

    def batches(self, wanted: Wanted, rows: int, optional: Collection[str] = ()) -> Iterator[RecordBatch]:
        if isinstance(self, JsonDocument) or any(map(self._is_joined, wanted.values())):
            yield from super().batches(wanted, rows, optional)
            return
        for first, block in self._file.blocks():
            for start in range(0, len(block), rows):
                lines, number = block[start : start + rows], first + start
                if columns := _plain_columns(lines, wanted.values()):
                    yield RecordBatch(self, range(number, number + len(lines)), columns)
                elif records := list(self._values(self._parsed(enumerate(lines, number)), wanted, optional)):
                    _, numbers, values = zip(*records, strict=True)
                    yield RecordBatch(self, numbers, list(map(list, zip(*values, strict=True))))

    def _records(self, wanted: Wanted, optional: Collection[str]) -> Iterator[Record]:
        return self._values(self._objects(wanted), wanted, optional)

    def _values(
        self, objects: Iterable[tuple[int, dict[str, Any]]], wanted: Wanted, optional: Collection[str]
    ) -> Iterator[Record]:
        for number, record in objects:
            try:
                values = tuple([record[column] for column in wanted.values()])
            except KeyError:
                present = set(map(fold, record))
                values = tuple(
                    None
                    if key in optional and fold(column) not in present
                    else record[find_column(list(record), column, key, self.place(number))]
                    for key, column in wanted.items()
                )
            yield Record(self, number, values)

    def _objects(self, wanted: Wanted) -> Iterator[tuple[int, dict[str, Any]]]:
        return self._parsed(self._file.lines())

    def _parsed(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in lines:
            if not line.strip():
                continue
            try:
                record = _decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{self.place(number)}: not valid JSON ({getattr(error, 'msg', error)}); mend or remove the line. "
                    "JSON Lines has one whole object a line, which `jq -c` writes"
                ) from None
            if not isinstance(record, dict):
                raise UserError(f"{self.place(number)}: each line must be a JSON object; got {line.strip():.40}")
            yield number, record


def _plain_columns(lines: list[str], names: Iterable[str]) -> list[list[Any]] | None:
    """Returns the columns in a fifth of the time, if every line is strict JSON with a text or an integer in each."""
    try:
        records = list(map(orjson.loads, lines))
        columns = [list(map(itemgetter(name), records)) for name in names]
    except (ValueError, KeyError, TypeError):
        return None
    # orjson reads an integer of over 64 bits as a float.
    return columns if set(map(type, chain(*columns))) <= {str, int, type(None)} else None


class JsonDocument(JsonLines):
    """One JSON value, or several one after the other. A list may hold bare texts where one column is wanted."""

    format, unit = "JSON", "record"

    def __init__(self, file: File, expected: Collection[str], is_list: bool) -> None:
        super().__init__(file)
        self._expected, self.is_list = expected, is_list

    def _objects(self, wanted: Wanted) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, item in enumerate(self._items(), 1):
            if isinstance(item, str | None) and len(wanted) <= 1:
                item = {next(iter(wanted.values()), "text"): item}
            if not isinstance(item, dict):
                raise UserError(f"{self.place(number)}: each item must be a JSON object; got {item!r:.40}")
            yield number, item

    def _items(self) -> Iterator[Any]:
        with self._file.text() as text:
            content = text.read(MAX_CHARS + 1)
        if len(content) > MAX_CHARS:
            return self._streamed()
        values, end = [], 0
        try:
            while (start := json.decoder.WHITESPACE.match(content, end).end()) < len(content):  # type: ignore[attr-defined]
                value, end = _decoder.raw_decode(content, start)
                values.append(value)
        except (ValueError, RecursionError) as error:
            line, fault = getattr(error, "lineno", 1), getattr(error, "msg", error)
            raise UserError(f"{self.name}, line {line}: not valid JSON ({fault}); mend it") from None
        if len(values) == 1 and isinstance(values[0], dict):
            return iter(records_in(values[0], self._expected, self.name))
        # Several lists of plain values are rows without names, and no lists of texts.
        is_list = len(values) == 1 and isinstance(values[0], list)
        return (item for value in values for item in (value if is_list or are_objects(value) else [value]))

    def _streamed(self) -> Iterator[Any]:
        """ijson keeps strictly to the standard, so it refuses the NaN that Python writes, and names no line."""
        import ijson

        remedy = "save it as JSON Lines, which has one object a line and any size"
        if not self.is_list:
            raise UserError(f"{self.name} has more than {MAX_CHARS:,} characters, and is no list of records; {remedy}")
        with self._file.text() as text:
            number, taken = 1, 0

            def read(size: int) -> bytes:
                nonlocal taken
                if taken > MAX_CHARS:  # since the last whole record
                    raise too_long(self.place(number), "record")
                taken += size
                return text.read(size).encode()

            try:  # Each block parses an unfinished text again, so they are large.
                for item in ijson.items(SimpleNamespace(read=read), "item", use_float=True, buf_size=1 << 22):
                    yield item
                    number, taken = number + 1, 0
            except ijson.JSONError as error:
                fault = first_line(error)
                raise UserError(f"{self.place(number)}: not strictly JSON ({fault}); mend it, or {remedy}") from None
