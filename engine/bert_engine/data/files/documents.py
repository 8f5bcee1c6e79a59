"""Reads a part of any supported format as a stream of documents, in chunks of a bounded size."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Literal, NamedTuple

from bert_engine.data.files.csv_tables import CsvTable
from bert_engine.data.files.dialect import Dialect
from bert_engine.data.files.finding import pydoc_path
from bert_engine.data.files.json_tables import JsonDocument, JsonLines
from bert_engine.data.files.parts import File, Part
from bert_engine.data.files.records import Table
from bert_engine.data.files.tables import BINARY_SUFFIXES, TABLE_SUFFIXES, open_table
from bert_engine.data.files.workbooks import WORKBOOK_SUFFIXES
from bert_engine.support.errors import UserError

CHUNK_CHARS = 1 << 14
_SNIFF_CHARS = 1 << 20

Documents = Literal["auto", "blank_lines", "lines", "files"]
WIKI, PYDOC = "WikiExtractor", "Python's help topics"
_PLAIN = {"blank_lines": "blank lines between documents", "lines": "a document a line", "files": "a document a file"}

_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")
_UP_TO_LAST_GAP = re.compile(r".*\S(?=\s)", re.DOTALL)


class TextOptions(NamedTuple):
    """The keys of a config that say where a part's documents are."""

    column: str = "text"
    documents: Documents = "auto"
    dialect: Dialect = Dialect()


class Chunk(NamedTuple):
    text: str
    ends_document: bool


class Text:
    def __init__(self, part: Part, options: TextOptions) -> None:
        self.part = part
        self._wanted, self._verbatim = {"data.text_column": options.column}, options.documents == "files"
        self._table = self._as_table(options)
        self.format = self._table.format if self._table else _plain_format(self._file, options.documents)

    def is_empty(self) -> bool:
        return next(self.chunks(), None) is None

    def check_is_no_table(self, options: TextOptions) -> None:
        """Refuses plain text that may as well be a table, whose other columns would be learned as text."""
        table = None if self._table or options.documents != "auto" else open_table(self.part, self._wanted)
        if isinstance(table, CsvTable) and table.sources_of(options.column):
            raise UserError(
                f"{self.part.name} looks like a table; set data.delimiter (tab, or a sign such as |) to read its "
                f"column {options.column!r}, or data.documents=lines to read it as it stands"
            )

    def chunks(self) -> Iterator[Chunk]:
        return _chunks(self._stretches(), self._verbatim)

    @property
    def _file(self) -> File:
        assert isinstance(self.part, File)
        return self.part

    def _as_table(self, options: TextOptions) -> Table | None:
        suffix = self.part.suffix
        if suffix in BINARY_SUFFIXES or suffix in WORKBOOK_SUFFIXES:
            return self._open_table(options.dialect)
        if options.documents != "auto" and suffix not in TABLE_SUFFIXES:
            return None
        if not self._verbatim:
            return self._open_table(options.dialect)
        with suppress(UserError):  # Among source code, a .json or .csv without the column is one more file.
            table = self._open_table(options.dialect)
            if isinstance(table, JsonDocument) and not table.is_list:
                table = JsonLines(self._file)  # A file of settings is no table, whatever lies deep inside it.
            if table and table.sources_of(options.column):
                return table
        return None

    def _open_table(self, dialect: Dialect) -> Table | None:
        return open_table(self.part, self._wanted, dialect, sniff=False)

    def _stretches(self) -> Iterator[str | None]:
        """Yields pieces of text, and None after each document."""
        if self._table:
            yield from _whole(self._column(self._table))
        elif self.format == PYDOC:
            yield from _whole(_pydoc_paragraphs())
        else:
            separates = {WIKI: _is_wiki_tag, _PLAIN["files"]: lambda _: False}.get(self.format, str.isspace)
            with self._file.text() as text:
                yield from _lines(text, separates, each_is_a_document=self.format == _PLAIN["lines"])

    def _column(self, table: Table) -> Iterator[str]:
        for record in table.records(self._wanted):
            [value] = record.values
            if isinstance(value, str):
                # JSON can spell half of an emoji, which no tokenizer takes.
                yield value if value.isascii() else value.encode(errors="ignore").decode()
            elif table.format == "workbook":  # Excel turns a text such as 42 into a number.
                yield str(value)
            elif value is not None and value == value:  # NaN is pandas' word for nothing.
                raise UserError(
                    f"{record.place}: {self._wanted['data.text_column']} must be text; got {value!r:.40}. "
                    "Mend it, or set data.text_column to another column"
                )


def _plain_format(file: File, documents: Documents) -> str:
    if file.path == pydoc_path():
        return PYDOC
    if documents == "files":
        return _PLAIN[documents]
    with file.text() as text:
        head = text.read(_SNIFF_CHARS).strip()
    if head.startswith("<doc "):
        return WIKI
    return _PLAIN.get(documents) or _PLAIN["blank_lines" if _BLANK_LINE.search(head) else "lines"]


def _is_wiki_tag(line: str) -> bool:
    return line.startswith(("<doc ", "</doc>"))


def _lines(text: IO[str], separates: Callable[[str], bool], each_is_a_document: bool) -> Iterator[str | None]:
    starts_line = True
    for part in iter(partial(text.readline, CHUNK_CHARS), ""):
        if starts_line and separates(part):
            yield None
        else:
            yield part
        starts_line = part[-1] == "\n"
        if starts_line and each_is_a_document:
            yield None
    yield None


def _whole(documents: Iterable[str]) -> Iterator[str | None]:
    for document in documents:
        yield document
        yield None


def _pydoc_paragraphs() -> Iterable[str]:
    """Returns each paragraph once, since the topics quote each other and validation text must be new."""
    from pydoc_data.topics import topics

    return dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in _BLANK_LINE.split(topic))


def _chunks(parts: Iterable[str | None], verbatim: bool) -> Iterator[Chunk]:
    """Cuts fall just before white space, where most tokenizers cut too."""
    tidy: Callable[[str], str] = str if verbatim else _tidy
    pending, begun = "", False
    for part in parts:
        if part is None:
            if begun or (pending and not pending.isspace()):
                yield Chunk(pending if verbatim else _tidy(pending).rstrip(), True)
            pending, begun = "", False
            continue
        part = part.replace("\ufeff", "")
        pending = pending + part if pending or begun or verbatim else part.lstrip()
        start = 0
        while len(pending) - start > CHUNK_CHARS:
            gap = _UP_TO_LAST_GAP.match(pending, start, start + CHUNK_CHARS)
            end = gap.end() if gap else start + CHUNK_CHARS
            yield Chunk(tidy(pending[start:end]), False)
            start, begun = end, True
        pending = pending[start:]


def _tidy(text: str) -> str:
    """Removes the blanks at the ends of lines, which a byte-level tokenizer would keep."""
    return "\n".join(map(str.rstrip, text.split("\n")))
