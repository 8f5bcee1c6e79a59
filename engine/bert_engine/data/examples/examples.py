"""Tokenized examples in memory, as columns of rows of unequal length."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

# Where an example came from, and its text, for a table of mistakes. They are no part of what a run learns from.
SHOWN_COLUMNS = ("origin", "excerpt")
_FEW_VALUES = 2**13  # for which the number of numpy's calls counts for more than their speed


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each row starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def runs(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start, of each length, end to end."""
    offsets = offsets_of(lengths)
    if offsets[-1] < _FEW_VALUES:
        return (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])
    # A running sum of steps, since `np.repeat` is slower and holds Python's lock, for which a GPU's launches wait.
    filled = lengths > 0
    steps, shifts = np.ones(offsets[-1], np.int64), (starts - offsets[:-1])[filled]
    steps[offsets[:-1][filled]] += np.diff(shifts, prepend=1)
    return np.cumsum(steps, out=steps)


@dataclass(frozen=True, eq=False)
class Ragged:
    values: np.ndarray  # all rows end to end
    offsets: np.ndarray  # [rows + 1]

    @classmethod
    def cut(cls, values: np.ndarray, lengths: np.ndarray | int = 1) -> "Ragged":
        """`values` in rows of these lengths, or all of one length."""
        if isinstance(lengths, int):
            return cls(values, np.arange(0, len(values) + 1, lengths))
        return cls(values, offsets_of(lengths))

    @classmethod
    def of(cls, rows: Sequence[Sequence[Any]], dtype: type = np.int32) -> "Ragged":
        return cls.cut(np.fromiter(itertools.chain.from_iterable(rows), dtype), np.fromiter(map(len, rows), np.int64))

    @classmethod
    def of_texts(cls, texts: Sequence[str]) -> "Ragged":
        """Holds each text as the bytes that `text` reads."""
        rows = [text.encode(errors="replace") for text in texts]
        return cls.cut(np.frombuffer(b"".join(rows), np.uint8), np.fromiter(map(len, rows), np.int64))

    @classmethod
    def join(cls, parts: Sequence["Ragged"]) -> "Ragged":
        values, lengths = [part.values for part in parts], [part.lengths for part in parts]
        return cls.cut(np.concatenate(values), np.concatenate(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def text(self, row: int) -> str:
        return self[row].tobytes().decode()

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """The row of each value."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, rows: np.ndarray | range) -> "Ragged":
        """A range of neighbouring rows gives a view."""
        if isinstance(rows, range):
            offsets = self.offsets[rows.start : rows.stop + 1]
            return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        return Ragged.cut(self.values[runs(starts, lengths)], lengths)

    def grouped(self, counts: np.ndarray) -> "Ragged":
        """With each `counts[i]` rows in turn made one."""
        return Ragged(self.values, self.offsets[offsets_of(counts)])

    def beside(self, other: "Ragged | None") -> "Ragged":
        """Returns each row followed by that of `other`."""
        if other is None:
            return self
        order = np.argsort(np.concatenate([self.owners, other.owners]), kind="stable")
        return Ragged(np.concatenate([self.values, other.values])[order], self.offsets + other.offsets)

    def holding(self, values: np.ndarray) -> "Ragged":
        return Ragged(values, self.offsets)


class Examples(dict[str, Ragged]):
    """Columns by name, each with one row an example. An example has one or more sequences.

    `ids` and `types` hold its tokens, and `lengths` the length of each sequence. Until they are counted, `cut`
    tells the sequences that lost tokens. Until a run has split them, `groups` and `ties` may keep rows
    on one side. The other columns are the task's.
    """

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls({name: Ragged.join([part[name] for part in parts]) for name in parts[0]})

    @classmethod
    def load(cls, path: Path) -> "Examples | None":
        """None if the file is missing or damaged."""
        try:
            arrays = load_file(path)
        except (OSError, SafetensorError):
            return None
        names = sorted({name.partition(".")[0] for name in arrays})
        return cls({name: Ragged(arrays[f"{name}.values"], arrays[f"{name}.offsets"]) for name in names})

    @property
    def count(self) -> int:
        return len(self["ids"])

    @property
    def tokens(self) -> int:
        return len(self["ids"].values)

    @property
    def token_offsets(self) -> np.ndarray:
        """Where each example starts among all tokens, and where the last one ends."""
        return self["ids"].offsets

    def take(self, rows: np.ndarray | range) -> "Examples":
        return Examples({name: column.take(rows) for name, column in self.items()})

    def without(self, *names: str) -> "Examples":
        return Examples({name: column for name, column in self.items() if name not in names})

    def to_bytes(self) -> bytes:
        """What `load` reads."""
        return save(self._arrays())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, array in sorted(self.without(*SHOWN_COLUMNS)._arrays().items()):
            digest.update(f"{name} {array.dtype} {len(array)}".encode())
            digest.update(array.data)
        return digest.hexdigest()

    def _arrays(self) -> dict[str, np.ndarray]:
        parts = itertools.product(self, ("values", "offsets"))
        return {f"{name}.{part}": np.ascontiguousarray(getattr(self[name], part)) for name, part in parts}
