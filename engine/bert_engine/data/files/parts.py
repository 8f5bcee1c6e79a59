"""The parts that a source of text consists of: files, and tables in memory."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from bert_engine.data.files.decoding import is_unicode, open_text, whole_characters
from bert_engine.data.files.dialect import MAX_CHARS, too_long
from bert_engine.support.errors import UserError

_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".snappy")
_DIGEST_ROWS = 1024
_BLOCK_CHARS = 1 << 17


def content_suffix(path: Path) -> str:
    """Returns the suffix that tells the format: `.csv` for Part1.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


@dataclass
class File:
    path: Path
    encoding: str | None = None  # of its text, if that is not Unicode
    _opened: IO[bytes] | None = field(default=None, compare=False, repr=False)

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        return content_suffix(self.path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def position(self) -> int:
        """Returns how many of its bytes the latest reader has taken."""
        file = self._opened
        return self.size if file is None or file.closed else os.lseek(file.fileno(), 0, os.SEEK_CUR)

    def open(self) -> IO[bytes]:
        try:
            self._opened = self.path.open("rb")
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        return self._opened

    @contextmanager
    def text(self, errors: str = "strict") -> Iterator[IO[str]]:
        with self.open() as file, open_text(file, errors, self._legacy_encoding) as text:
            yield text

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line with its number, from 1, and without its line end."""
        for first, lines in self.blocks():
            yield from enumerate(lines, first)

    def blocks(self) -> Iterator[tuple[int, list[str]]]:
        """Yields the same lines some hundred kilobytes at a time, with the number of the first."""
        with self.text() as text:
            first = 1
            while block := text.read(_BLOCK_CHARS) + text.readline(MAX_CHARS + 2):
                lines = block.removesuffix("\n").split("\n")
                if len(lines[-1]) > MAX_CHARS:
                    raise too_long(f"{self.name}, line {first + len(lines) - 1}", "line")
                # Files that were joined keep their byte order marks.
                yield first, [line.lstrip("\ufeff") for line in lines] if "\ufeff" in block else lines
                first += len(lines)

    @cached_property
    def _legacy_encoding(self) -> str | None:
        """Bytes that are valid Unicode are read as that, so that one key serves files of both kinds."""
        if self.encoding is None:
            return None
        with self.open() as file:
            return None if is_unicode(file) else self.encoding


@dataclass
class Qrels(File):
    """The judgements of one split. It stands for the whole corpus among the parts of a source."""

    corpus: list[Path] = field(default_factory=list)
    queries: list[Path] = field(default_factory=list)


@dataclass(eq=False)
class InMemory:
    name: str
    table: Any  # a pyarrow.Table
    suffix: str = ".arrow"
    size: int = 0
    position: int = 0

    @classmethod
    def of(cls, value: Any, name: str) -> "InMemory":
        """Converts a `datasets.Dataset`, or a table of pandas or pyarrow."""
        import pyarrow

        if is_data_set := hasattr(value, "with_format"):
            _check_data_set(value, name)
        try:
            if is_data_set:
                table = value.with_format("arrow")[:]  # In the order that a shuffle or a selection has given it.
                return cls(name, table.replace_schema_metadata(value.features.arrow_schema.metadata))
            if hasattr(value, "iloc"):
                return cls(name, pyarrow.table([arrow_column(one) for _, one in value.items()], [*map(str, value)]))
            return cls(name, pyarrow.table(value))
        except (pyarrow.ArrowException, TypeError, ValueError, NotImplementedError, AttributeError) as error:
            raise UserError(f"{name}: cannot read this {type(value).__name__} as a table: {error}") from None

    @cached_property
    def digest(self) -> str:
        """Returns a hash of the values that does not depend on how they lie in memory."""
        content = hashlib.sha256(repr(self.table.column_names).encode())
        for start in range(0, len(self.table), _DIGEST_ROWS):
            content.update(ascii(self.table.slice(start, _DIGEST_ROWS).to_pydict()).encode())
        return content.hexdigest()


def is_table(value: Any) -> bool:
    return hasattr(value, "columns") or hasattr(value, "with_format")


def _check_data_set(data_set: Any, name: str) -> None:
    if not hasattr(data_set, "__len__"):
        raise UserError(f"{name} is a stream; load the data set without streaming, or name its files")
    if data_set.format["type"] == "custom":
        raise UserError(f"{name} has a transform, which would not run; apply it with map, or call with_format(None)")


def arrow_column(cells: Any) -> Any:
    """NaN is an empty cell. Cells that fit no one type all become texts, as in a CSV."""
    import pyarrow

    try:
        return pyarrow.array(cells, from_pandas=True)
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        texts = (json.dumps(cell, default=str) if isinstance(cell, list | tuple | dict) else cell for cell in cells)
        return pyarrow.array([None if is_empty(one) else whole_characters(str(one)) for one in texts], pyarrow.string())


def is_empty(cell: Any) -> bool:
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>", "NaT")


class InMemorySplits:
    """A table, or a `DatasetDict` of them, as the value of a config's key."""

    def __init__(self, value: Any) -> None:
        self._tables = dict(value) if isinstance(value, Mapping) else {"": value}

    @staticmethod
    def takes(value: Any) -> bool:
        tables = list(value.values()) if isinstance(value, Mapping) else [value]
        return bool(tables) and all(map(is_table, tables))

    @cached_property
    def splits(self) -> dict[str, list["Part"]]:
        return {
            str(split): [InMemory.of(table, f"the {split or type(table).__name__} table in memory")]
            for split, table in self._tables.items()
        }

    def __str__(self) -> str:
        return "<table in memory>"


Part = File | InMemory
