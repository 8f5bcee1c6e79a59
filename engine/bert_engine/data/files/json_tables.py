"""JSON Lines and JSON arrays, read a record at a time."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import IO, Any

from bert_engine.data.files.parts import File
from bert_engine.data.files.records import Record, Table, Wanted, find_column, fold
from bert_engine.support.errors import UserError

_HEAD_RECORDS = 100  # These name the columns.
_BLOCK_CHARS = 1 << 16
_LONGEST_LITERAL = 16  # An error this near the end of a block may be a number, a `false` or an escape that goes on.
_BLANKS = re.compile(r"\s*")
_decoder = json.JSONDecoder(strict=False)


class JsonLines(Table):
    format = "JSON Lines"

    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file

    @cached_property
    def columns(self) -> list[str]:  # type: ignore[override]
        head = islice(self._objects({}), _HEAD_RECORDS)
        return list(dict.fromkeys(key for _, record in head for key in record))

    def records(self, wanted: Wanted, strict: bool = False) -> Iterator[Record]:
        for number, record in self._objects(wanted):
            try:
                values = tuple([record[column] for column in wanted.values()])
            except KeyError:
                values = tuple(self._value(record, number, key, column, strict) for key, column in wanted.items())
            yield Record(self, number, values)

    def _value(self, record: dict[str, Any], number: int, key: str, column: str, strict: bool) -> Any:
        here = strict or fold(column) in map(fold, record)
        return record.get(find_column(list(record) if here else self.columns, column, key, self._place(number)))

    def _objects(self, wanted: Wanted) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in self._file.lines():
            if not line.strip():
                continue
            try:
                record = _decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{self._place(number)}: not valid JSON ({getattr(error, 'msg', error)}); mend or remove the line. "
                    "JSON Lines has one whole object a line, which `jq -c` writes; `jq -c '.KEY[]'` takes the records "
                    "out of an object"
                ) from None
            if not isinstance(record, dict):
                raise UserError(f"{self._place(number)}: each line must be a JSON object; got {line.strip():.40}")
            yield number, record

    def _place(self, number: int) -> str:
        return f"{self.name}, line {number}"


class JsonArray(JsonLines):
    """Of objects, or of texts where one column is wanted."""

    format = "JSON array"

    def _objects(self, wanted: Wanted) -> Iterator[tuple[int, dict[str, Any]]]:
        with self._file.text() as text:
            cursor = _Cursor(text)
            try:
                for number, item in cursor.items():
                    if isinstance(item, str | None) and len(wanted) <= 1:
                        item = {next(iter(wanted.values()), "text"): item}
                    if not isinstance(item, dict):
                        raise UserError(f"{self._place(number)}: each item must be a JSON object; got {item!r:.40}")
                    yield number, item
            except (json.JSONDecodeError, RecursionError) as error:
                line = cursor.line_at(getattr(error, "pos", 0))
                raise UserError(f"{self._place(line)}: not valid JSON ({getattr(error, 'msg', error)})") from None


class _Cursor:
    """Steps through an array with no more of it in memory than its longest item."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._block, self._at, self._line = text, "", 0, 1

    def items(self) -> Iterator[tuple[int, Any]]:
        self._take("[")
        while self._peek() != "]":
            yield self._line, self._item()
            if self._peek() != "]":
                self._take(",")
        self._take("]")
        if self._peek():
            raise json.JSONDecodeError("Text after the end of the array", self._block, self._at)

    def line_at(self, place: int) -> int:
        return self._line + self._block.count("\n", self._at, place)

    def _item(self) -> Any:
        while True:
            try:
                item, end = _decoder.raw_decode(self._block, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._block) - _LONGEST_LITERAL
                if not (cut and self._read_more()):
                    raise
            else:
                self._move_to(end)
                return item

    def _peek(self) -> str:
        """The next character that is no blank; nothing at the end."""
        while True:
            self._move_to(_BLANKS.match(self._block, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._block) or not self._read_more():
                return self._block[self._at : self._at + 1]

    def _take(self, sign: str) -> None:
        if self._peek() != sign:
            raise json.JSONDecodeError(f"Expecting {sign!r}", self._block, self._at)
        self._at += 1

    def _move_to(self, place: int) -> None:
        self._line, self._at = self.line_at(place), place

    def _read_more(self) -> bool:
        if more := self._text.read(max(_BLOCK_CHARS, len(self._block) - self._at)):
            self._block, self._at = self._block[self._at :] + more, 0
        return bool(more)
