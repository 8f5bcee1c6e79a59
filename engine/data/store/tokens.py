"""The token store: tokenized documents on disk, mapped into memory.

tokens.bin    every document as cls, text, sep; uint16, or uint32 for a vocabulary above 65,536
offsets.bin   int64: where each document starts, then the end of the last
counts.bin    int64: how often each token occurs
store.json    the format version and the sizes; written last, so a store without it does not exist
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from engine.data.disk import read_json, sync, write_json
from engine.errors import UserError

FORMAT_VERSION = 1
FRAME = 2  # A document's cls and sep.
_LONG_DOCUMENT = 1 << 14


class UnusableStore(UserError):
    """A store that is missing, damaged or of another format version."""


class TokenStore:
    """Opening one takes the same time at any size. `tokens` counts text alone, and `ids` includes the frames."""

    def __init__(self, folder: Path) -> None:
        manifest = read_json(folder / "store.json")
        if manifest.get("version") != FORMAT_VERSION:
            raise UnusableStore(f"{folder} is not a token store of format version {FORMAT_VERSION}")
        self.documents: int = manifest["documents"]
        self.tokens: int = manifest["tokens"]
        # At least 99% of the tokens are in documents of this length or more.
        self.short_document: int = manifest["short_document"]
        vocab_size = manifest["vocab_size"]
        self.ids = _map(folder / "tokens.bin", token_dtype(vocab_size), self.tokens + FRAME * self.documents)
        self.offsets = _map(folder / "offsets.bin", np.dtype("<i8"), self.documents + 1)
        self.counts = _map(folder / "counts.bin", np.dtype("<i8"), vocab_size)


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def write_store(folder: Path, vocab_size: int, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    """Each block holds the next framed ids, and the text lengths of the next documents; the two need not line up."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "store.json").unlink(missing_ok=True)
    counts = np.zeros(vocab_size, dtype="<i8")
    tokens_by_length = np.zeros(_LONG_DOCUMENT + 1)
    documents = end = 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "offsets.bin").open("wb") as offsets:
        offsets.write(bytes(8))
        for ids, lengths in blocks:
            tokens.write(ids.astype(token_dtype(vocab_size), copy=False).data)
            offsets.write((end + np.cumsum(lengths + FRAME)).astype("<i8").data)
            counts += np.bincount(ids, minlength=vocab_size)
            tokens_by_length += np.bincount(np.minimum(lengths, _LONG_DOCUMENT), lengths, _LONG_DOCUMENT + 1)
            documents += len(lengths)
            end += int(lengths.sum()) + FRAME * len(lengths)
        sync(tokens)
        sync(offsets)
    with (folder / "counts.bin").open("wb") as file:
        file.write(counts.data)
        sync(file)
    total = end - FRAME * documents
    short = int(np.searchsorted(np.cumsum(tokens_by_length), 0.01 * total))
    sizes = {"vocab_size": vocab_size, "documents": documents, "tokens": total, "short_document": short}
    write_json(folder / "store.json", {"version": FORMAT_VERSION, **sizes})


def _map(path: Path, dtype: np.dtype, length: int) -> np.ndarray:
    if not path.is_file() or path.stat().st_size != length * dtype.itemsize:
        raise UnusableStore(f"{path} is missing or cut short")
    return np.asarray(np.memmap(path, dtype, mode="r"))
