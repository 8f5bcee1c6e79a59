"""Streams text files through a tokenizer, on all cores and in bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from engine.data.ahead import map_ahead
from engine.data.files.documents import Chunk, TextFile, open_file
from engine.data.store.spool import Spool
from engine.data.tokenizers.tokenizer import Tokenizer

BATCH_CHARS = min(os.cpu_count() or 1, 64) << 17
_CHARS_PER_CHUNK = 64  # What an encoding costs in memory however short its text is.


def tokenize(files: Sequence[TextFile], tokenizer: Tokenizer, spool: Spool, advance: Callable[[int], None]) -> None:
    """Fills `spool`, going on after the documents that it has. `advance` is told of the files' bytes as they pass."""

    def encode(chunks: list[Chunk]) -> tuple[np.ndarray, np.ndarray]:
        ids, ends = tokenizer.encode([chunk.text for chunk in chunks])
        return ids, ends[[chunk.ends_document for chunk in chunks]]

    # The tokenizer spreads each batch over the cores. With a second batch under way they stay busy while the first
    # one's ids pass through Python.
    with map_ahead(encode, _batches(files, spool.documents, advance), threads=2, depth=3) as encoded:
        spool.append(encoded)


def _batches(files: Iterable[TextFile], skip: int, advance: Callable[[int], None]) -> Iterator[list[Chunk]]:
    batch: list[Chunk] = []
    size = 0
    for source in files:
        with open_file(source.path) as file:
            told = 0
            for chunk in source.chunks(file):
                if skip:
                    skip -= chunk.ends_document
                    continue
                batch.append(chunk)
                size += len(chunk.text) + _CHARS_PER_CHUNK
                if size >= BATCH_CHARS:
                    yield batch
                    batch, size, position = [], 0, file.tell()
                    advance(position - told)
                    told = position
        advance(source.path.stat().st_size - told)
    if batch:
        yield batch
