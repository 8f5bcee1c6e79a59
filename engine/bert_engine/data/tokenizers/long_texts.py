"""Bounds what a long text costs. The `tokenizers` library takes some hundred bytes for each character of a call."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from bert_engine.data.tokenizers.packed import Encode, PackedIds, replace_rows

LONGEST_WINDOW = 1 << 20
_CALL_CHARACTERS = 1 << 22
_CHARACTERS_A_TOKEN = 32
_CONTEXT = 32
_TRIED_CUTS = 8
_BLANK = re.compile(r"(?<=\S)[ \n]")


def encode_kept_part(encode: Encode, texts: Sequence[str], limit: int, truncation_side: str) -> PackedIds:
    """Encodes enough of each text that the `limit` tokens which truncation keeps are those of the whole text."""

    def encode_parts(texts: Sequence[str], size: int) -> PackedIds:
        if max(map(len, texts), default=0) <= size:
            return encode(texts)
        parts = [text if len(text) <= size else _kept_part(text, size, truncation_side) for text in texts]
        packed = encode(parts)
        is_cut = np.array([len(part) < len(text) for part, text in zip(parts, texts, strict=True)])
        short = np.flatnonzero(is_cut & (packed.counts <= 2 * limit + _CONTEXT))  # The tokens near a cut may differ.
        if not short.size:
            return packed
        return replace_rows(packed, short, encode_parts([texts[row] for row in short.tolist()], 4 * size))

    return encode_parts(texts, _CHARACTERS_A_TOKEN * max(limit, 1))


def encode_in_windows(encode: Encode, texts: Sequence[str]) -> PackedIds:
    """Makes calls of a bounded size, and cuts a text that is longer than LONGEST_WINDOW."""
    if sum(map(len, texts)) <= LONGEST_WINDOW:
        return encode(texts)
    call: list[str] = []
    results, firsts, size, done = [], [], 0, 0
    for text in texts:
        firsts.append(done + len(call))
        for window in _windows(encode, text):
            if size + len(window) > _CALL_CHARACTERS:
                results.append(encode(call))
                call, size, done = [], 0, done + len(call)
            call.append(window)
            size += len(window)
    ids, counts = map(np.concatenate, zip(*results, encode(call), strict=True))
    return PackedIds(ids, np.add.reduceat(counts, firsts))


def _kept_part(text: str, size: int, truncation_side: str) -> str:
    """Returns `size` characters and the rest of the word there, since all of a word has a say in its first token."""
    if truncation_side == "left":
        end = len(text) - size
        least = max(end - LONGEST_WINDOW, 0)
        return text[max(text.rfind(" ", least, end), text.rfind("\n", least, end), least) :]
    blank = _BLANK.search(text, size, size + LONGEST_WINDOW)
    return text[: blank.start() if blank else size + LONGEST_WINDOW]


def _windows(encode: Encode, text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > LONGEST_WINDOW:
        blanks = (blank.start() for blank in _BLANK.finditer(text, start + LONGEST_WINDOW // 2, start + LONGEST_WINDOW))
        clean = (at for at in islice(blanks, _TRIED_CUTS) if _is_clean_cut(encode, text, at))
        end = next(clean, start + LONGEST_WINDOW)
        yield text[start:end]
        start = end
    yield text[start:]


def _is_clean_cut(encode: Encode, text: str, at: int) -> bool:
    before, after = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
    return np.array_equal(encode([before, after]).ids, encode([before + after]).ids)
