"""The token store: tokenized documents on disk, mapped into memory.

tokens.bin    every document as cls, text, sep; uint16, or uint32 for a vocabulary above 65,536
offsets.bin   int64: where each document starts, then the end of the last
counts.bin    int64: how often each token occurs
store.json    the format version, the sizes and the checksums; written last, so a store without it does not exist
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bert_engine.migrations import first_store
from bert_engine.support.atomic import WriteError
from bert_engine.support.disk import checksum, read_json, stamp, sync, write_json
from bert_engine.support.errors import UserError

FORMAT_VERSION = 2
FRAME = 2  # A document's cls and sep.
ALWAYS_CHECKED_BYTES = 1 << 27  # A larger store is read through only when one of its files has been touched.
_FILES = ("tokens.bin", "offsets.bin", "counts.bin")
_LONG_DOCUMENT = 1 << 14
_BLOCK = 1 << 18
_INT64 = np.dtype("<i8")


class UnusableStore(UserError):
    """A store that is missing, damaged or of an unknown format version."""


class SourceSize(NamedTuple):
    """How much one source has in a store, where its documents lie together."""

    documents: int
    tokens: int
    short_document: int  # At least 99% of the tokens are in documents of this length or more.

    @property
    def size(self) -> int:
        return self.tokens + FRAME * self.documents


class TokenStore:
    """`tokens` counts text alone, and `ids` includes the frames."""

    def __init__(self, folder: Path) -> None:
        manifest = read_json(folder / "store.json")
        try:
            if manifest["version"] not in (1, FORMAT_VERSION):
                raise UnusableStore(f"{folder} is a token store of format version {manifest['version']}")
            whole = SourceSize(*(manifest[key] for key in SourceSize._fields))
            self.documents, self.tokens, self.short_document = whole
            self.sections = [SourceSize(*values) for values in manifest.get("sections", [whole])]
            self.ids = _map(folder / "tokens.bin", token_dtype(manifest["vocab_size"]), whole.size)
            self.offsets = _map(folder / "offsets.bin", _INT64, self.documents + 1)
            self.counts = _map(folder / "counts.bin", _INT64, manifest["vocab_size"])
        except (KeyError, TypeError):
            raise UnusableStore(f"{folder} is not a token store") from None
        self._check(folder, manifest)

    def _check(self, folder: Path, manifest: dict[str, Any]) -> None:
        large = self.ids.nbytes > ALWAYS_CHECKED_BYTES
        stamps = {name: stamp(folder / name) for name in (*_FILES, "store.json")}
        if large and read_json(folder / "checked.json") == stamps:
            return
        if manifest["version"] == FORMAT_VERSION:
            is_intact = manifest == _sealed(manifest, folder)
        else:
            is_intact = first_store.is_intact(self.ids, self.offsets, self.counts)
        if not is_intact:
            raise UnusableStore(f"{folder} has changed since it was written")
        if large:
            with suppress(WriteError):  # A store that cannot be written to is checked each time.
                write_json(folder / "checked.json", stamps)


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def write_store(
    folder: Path, vocab_size: int, blocks: Iterable[tuple[np.ndarray, np.ndarray]], sections: Sequence[int] = ()
) -> None:
    """Each block holds the next framed ids, and the text lengths of the next documents; the two need not line up.

    `sections` has the number of the first document of each source but the first.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "store.json").unlink(missing_ok=True)
    counts = np.zeros(vocab_size, dtype=_INT64)
    documents = end = 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "offsets.bin").open("wb") as offsets:
        offsets.write(bytes(8))
        for ids, lengths in blocks:
            tokens.write(ids.astype(token_dtype(vocab_size), copy=False).data)
            offsets.write((end + np.cumsum(lengths + FRAME)).astype(_INT64).data)
            counts += np.bincount(ids, minlength=vocab_size)
            documents += len(lengths)
            end += int(lengths.sum()) + FRAME * len(lengths)
        sync(tokens)
        sync(offsets)
    with (folder / "counts.bin").open("wb") as file:
        file.write(counts.data)
        sync(file)
    starts = _map(folder / "offsets.bin", _INT64, documents + 1)
    each = [_measure(starts[first : last + 1]) for first, last in pairwise([0, *sections, documents])]
    manifest = {"version": FORMAT_VERSION, "vocab_size": vocab_size, **_measure(starts)._asdict(), "sections": each}
    write_json(folder / "store.json", _sealed(manifest, folder))


def _measure(offsets: np.ndarray) -> SourceSize:
    tokens_by_length = np.zeros(_LONG_DOCUMENT + 1)
    for ends in _blocks(offsets):
        lengths = np.diff(ends) - FRAME
        tokens_by_length += np.bincount(np.minimum(lengths, _LONG_DOCUMENT), lengths, _LONG_DOCUMENT + 1)
    tokens = int(offsets[-1] - offsets[0]) - FRAME * (len(offsets) - 1)
    return SourceSize(len(offsets) - 1, tokens, int(np.searchsorted(np.cumsum(tokens_by_length), 0.01 * tokens)))


def _blocks(offsets: np.ndarray) -> Iterator[np.ndarray]:
    return (offsets[start : start + _BLOCK + 1] for start in range(0, len(offsets) - 1, _BLOCK))


def _sealed(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    values = {key: value for key, value in manifest.items() if key != "crc32"}
    own = zlib.crc32(json.dumps(values).encode())
    return values | {"crc32": {"store.json": own, **{name: checksum(folder / name) for name in _FILES}}}


def _map(path: Path, dtype: np.dtype, length: int) -> np.ndarray:
    if not length or not path.is_file() or path.stat().st_size != length * dtype.itemsize:
        raise UnusableStore(f"{path} is missing or cut short")
    return np.asarray(np.memmap(path, dtype, mode="r"))
