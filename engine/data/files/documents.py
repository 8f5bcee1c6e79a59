"""Reads a file of any supported format as a stream of documents, in chunks of a bounded size."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from engine.data.config import DataConfig
from engine.data.files import tables
from engine.data.files.decoding import open_text
from engine.data.files.finding import content_suffix, pydoc_path
from engine.errors import UserError

CHUNK_CHARS = 1 << 14
_SNIFF_CHARS = 1 << 20

JSON_LINES, CSV, PARQUET, WIKI, PYDOC = "JSON Lines", "CSV", "Parquet", "WikiExtractor", "Python's help topics"
_PLAIN = {"blank_lines": "blank lines between documents", "lines": "a document a line"}
FORMAT_OF_SUFFIX = {".jsonl": JSON_LINES, ".ndjson": JSON_LINES, ".json": JSON_LINES, ".csv": CSV, ".tsv": CSV}
FORMAT_OF_SUFFIX |= {".parquet": PARQUET}

_JSON_OBJECT = re.compile(r'\{\s*"[^"\n]*"\s*:')
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")
_UP_TO_LAST_GAP = re.compile(r".*\S(?=\s)", re.DOTALL)


class Chunk(NamedTuple):
    text: str
    ends_document: bool


@dataclass(frozen=True)
class TextFile:
    path: Path
    format: str
    column: str

    @classmethod
    def inspect(cls, path: Path, config: DataConfig) -> "TextFile":
        with open_file(path) as file:
            return cls(path, _format(file, config), config.text_column)

    def is_empty(self) -> bool:
        with open_file(self.path) as file:
            return next(self.chunks(file), None) is None

    def chunks(self, file: IO[bytes]) -> Iterator[Chunk]:
        """The text of `file`, which is this one opened: its position tells how far the reading is."""
        return _chunks(self._parts(file))

    def _parts(self, file: IO[bytes]) -> Iterator[str | None]:
        """Stretches of text, with None after each document."""
        if self.format == PYDOC:
            yield from _whole(_pydoc_paragraphs())
        elif self.format == PARQUET:
            yield from _whole(tables.parquet_rows(file, self.column))
        else:
            with open_text(file) as text:
                if self.format == JSON_LINES:
                    yield from _whole(tables.json_lines(text, file.name, self.column))
                elif self.format == CSV:
                    yield from _whole(tables.csv_rows(text, file.name, self.column))
                else:
                    separates = _is_wiki_tag if self.format == WIKI else str.isspace
                    yield from _lines(text, separates, each_is_a_document=self.format == _PLAIN["lines"])


def open_file(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _format(file: IO[bytes], config: DataConfig) -> str:
    path = Path(file.name)
    if path == pydoc_path():
        return PYDOC
    if content_suffix(path) in FORMAT_OF_SUFFIX:
        return FORMAT_OF_SUFFIX[content_suffix(path)]
    with open_text(file) as text:
        head = text.read(_SNIFF_CHARS).strip()
    if head.startswith("<doc "):
        return WIKI
    if config.documents != "auto":
        return _PLAIN[config.documents]
    if _JSON_OBJECT.match(head):  # WikiExtractor's --json output has no suffix.
        return JSON_LINES
    return _PLAIN["blank_lines" if _BLANK_LINE.search(head) else "lines"]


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
    """Each paragraph once: the topics quote each other at length, and validation text must be new."""
    from pydoc_data.topics import topics

    return dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in _BLANK_LINE.split(topic))


def _chunks(parts: Iterable[str | None]) -> Iterator[Chunk]:
    """Cuts fall just before white space, where tokenizers cut too, so they change no token."""
    pending, begun = "", False
    for part in parts:
        if part is None:
            if pending or begun:
                yield Chunk(_tidy(pending).rstrip(), True)
            pending, begun = "", False
            continue
        part = part.replace("\ufeff", "")
        pending = pending + part if pending or begun else part.lstrip()
        start = 0
        while len(pending) - start > CHUNK_CHARS:
            gap = _UP_TO_LAST_GAP.match(pending, start, start + CHUNK_CHARS)
            end = gap.end() if gap else start + CHUNK_CHARS
            yield Chunk(_tidy(pending[start:end]), False)
            start, begun = end, True
        pending = pending[start:]


def _tidy(text: str) -> str:
    """Without the blanks at the ends of lines, which a byte-level tokenizer would keep."""
    return "\n".join(map(str.rstrip, text.split("\n")))
