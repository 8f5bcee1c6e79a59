"""Streams text through a tokenizer, on all cores and in bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from bert_engine.data.files import Chunk, Text
from bert_engine.data.store.spool import Spool
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.data.tokenizers.coverage import SAMPLE_CHARS, Sample
from bert_engine.support.ahead import map_ahead

BATCH_CHARS = min(os.cpu_count() or 1, 64) << 17
LONGEST_CHUNK = 1 << 20  # An encoding takes some hundred bytes a character.
_CHARS_PER_CHUNK = 64  # What an encoding costs in memory however short its text is.
_CONTEXT = 32


class ChunkReader:
    """The chunks of several sources, end to end. It notes where each source ends, and keeps a sample of each."""

    def __init__(self, sources: Sequence[Sequence[Text]], advance: Callable[[int], None]) -> None:
        """`advance` is told of the files' bytes as they pass."""
        self._sources, self._advance = sources, advance
        self.samples = [Sample(SAMPLE_CHARS // len(sources)) for _ in sources]
        self.ends: list[int] = []  # in documents

    def __iter__(self) -> Iterator[Chunk]:
        documents = unreported = 0
        for texts, sample in zip(self._sources, self.samples, strict=True):
            for text in texts:
                told = 0
                for chunk in text.chunks():
                    sample.add(chunk.text)
                    documents += chunk.ends_document
                    yield chunk
                    if (unreported := unreported + len(chunk.text)) >= BATCH_CHARS:
                        position = max(text.part.position, told)
                        self._advance(position - told)
                        told, unreported = position, 0
                self._advance(text.part.size - told)
            self.ends.append(documents)


def tokenize(chunks: Iterable[Chunk], tokenizer: Tokenizer, spool: Spool, mend_cuts: bool = True) -> None:
    """Fills `spool`, going on after the documents that it has."""

    def encode(batch: list[Chunk]) -> tuple[np.ndarray, np.ndarray]:
        ids, ends = tokenizer.encode([chunk.text for chunk in batch])
        return ids, ends[[chunk.ends_document for chunk in batch]]

    rest = _after(chunks, spool.documents)
    # The tokenizer spreads each batch over the cores. With a second batch under way they stay busy while the first
    # one's ids pass through Python. One written in Python may have parts that only one thread can use.
    threads, depth = (2, 3) if tokenizer.backend else (1, 1)
    with map_ahead(encode, _batches(_mended(rest, tokenizer) if mend_cuts else rest), threads, depth) as encoded:
        spool.append(encoded)


def _after(chunks: Iterable[Chunk], documents: int) -> Iterator[Chunk]:
    for chunk in chunks:
        if documents:
            documents -= chunk.ends_document
        else:
            yield chunk


def _mended(chunks: Iterable[Chunk], tokenizer: Tokenizer) -> Iterator[Chunk]:
    """Joins the chunks of a document wherever the cut between them would change its tokens."""
    held = ""
    for chunk in chunks:
        if held and (len(held) >= LONGEST_CHUNK or _is_clean_cut(held[-_CONTEXT:], chunk.text[:_CONTEXT], tokenizer)):
            yield Chunk(held, False)
            held = ""
        if chunk.ends_document:
            yield Chunk(held + chunk.text, True) if held else chunk
            held = ""
        else:
            held += chunk.text


def _is_clean_cut(before: str, after: str, tokenizer: Tokenizer) -> bool:
    between_words = after[:1].isspace() and not before[-1].isspace()
    return between_words and tokenizer.ids(before) + tokenizer.ids(after) == tokenizer.ids(before + after)


def _batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    batch: list[Chunk] = []
    size = 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk.text) + _CHARS_PER_CHUNK
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
