"""Tokenized documents on their way into a store: appended to as the text is read, and kept across a kill."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from bert_engine.data.store.tokens import FRAME, token_dtype
from bert_engine.data.tokenizers.tokenizer import Tokenizer
from bert_engine.support.disk import checksum, read_json, sync, write_json

# `length` leaves out the frame, and is 0 for a document of which the tokenizer kept nothing.
RECORD = np.dtype([("length", "<i8"), ("digest", "<u8")])
COMMIT_SECONDS = 5.0
_BLOCK_DOCUMENTS = 1 << 15
_BLOCK_TOKENS = 1 << 20


class Spool:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._ids, self._records, self._state = folder / "tokens.bin", folder / "documents.bin", folder / "state.json"
        self._special = tokenizer.special
        self._dtype = token_dtype(tokenizer.vocab_size)
        self.vocab_size = tokenizer.vocab_size
        state = read_json(self._state)
        try:
            self.documents, self.tokens = int(state["documents"]), int(state["tokens"])
            self._checked = {path: (size, checksum(path, 0, size)) for path, size in self._sizes().items()}
            whole = [crc for _, crc in self._checked.values()] == state["crc32"]
        except (KeyError, TypeError, ValueError, FileNotFoundError):
            whole = False
        if not whole:  # Its files were deleted or changed, so what the state counts is not there.
            self.documents = self.tokens = 0
            self._checked = dict.fromkeys(self._sizes(), (0, 0))

    def _sizes(self) -> dict[Path, int]:
        """Returns how many bytes of each file are whole documents."""
        ids = (self.tokens + FRAME * self.documents) * self._dtype.itemsize
        return {self._ids: ids, self._records: self.documents * RECORD.itemsize}

    def _commit(self) -> None:
        for path, size in self._sizes().items():
            checked, crc = self._checked[path]
            self._checked[path] = size, checksum(path, checked, size, crc)
        checksums = [crc for _, crc in self._checked.values()]
        write_json(self._state, {"documents": self.documents, "tokens": self.tokens, "crc32": checksums})

    def append(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Takes ids, and the places in them where documents end. A document may go on in the next batch."""
        digest, length, committed = hashlib.blake2b(digest_size=8), 0, time.monotonic()
        with self._ids.open("ab") as ids_file, self._records.open("ab") as records_file:

            def commit() -> None:
                sync(ids_file)
                sync(records_file)
                self._commit()

            # What a killed process wrote after its last commit goes. The cls of the next document is always there.
            ids_file.truncate(self._sizes()[self._ids])
            records_file.truncate(self._sizes()[self._records])
            ids_file.write(np.array([self._special.cls], self._dtype).data)
            for ids, ends in batches:
                ids = ids.astype(self._dtype)
                joints = np.tile([self._special.sep, self._special.cls], len(ends))
                ids_file.write(np.insert(ids, np.repeat(ends, FRAME), joints).data)
                records, start, view = [], 0, ids.data
                for end in ends.tolist():
                    digest.update(view[start:end])
                    records.append((length + end - start, int.from_bytes(digest.digest(), "little")))
                    digest, length, start = hashlib.blake2b(digest_size=8), 0, end
                digest.update(view[start:])
                length += len(ids) - start
                finished = np.array(records, RECORD)
                records_file.write(finished.data)
                self.documents += len(finished)
                self.tokens += int(finished["length"].sum())
                if time.monotonic() - committed >= COMMIT_SECONDS:
                    commit()
                    committed = time.monotonic()
            commit()

    def records(self) -> Iterator[np.ndarray]:
        with self._records.open("rb") as file:
            while len(block := np.fromfile(file, RECORD, _BLOCK_DOCUMENTS)):
                yield block

    def select(self, spans: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields blocks for `write_store`, with each document's tokens from its start to its stop, if it has any.

        `spans` has the starts and stops for each block of `records`.
        """
        with self._ids.open("rb") as file:
            for records, (start, stop) in zip(self.records(), spans, strict=True):
                kept = stop > start
                one, no = np.ones_like(start), np.zeros_like(kept)
                # Five runs a document: cls, before the span, the span, after it, sep.
                bounds = np.cumsum(np.stack([one, start, stop - start, records["length"] - stop, one], axis=1))
                wanted = np.stack([kept, no, kept, no, kept], axis=1).ravel()
                yield np.empty(0, self._dtype), (stop - start)[kept]
                for low in range(0, bounds[-1], _BLOCK_TOKENS):
                    high = min(low + _BLOCK_TOKENS, bounds[-1])
                    runs = np.diff(np.clip(bounds, low, high), prepend=low)
                    yield np.fromfile(file, self._dtype, high - low)[np.repeat(wanted, runs)], start[:0]
