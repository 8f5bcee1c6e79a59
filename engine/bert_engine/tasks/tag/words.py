"""Finds the words of texts, and the tokens of each."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bert_engine.data.examples.examples import Ragged
from bert_engine.data.examples.framing import Framer
from bert_engine.support.errors import UserError
from bert_engine.tasks.tag.splitting import Span, WordRules, tokenizer_words

MAX_CHARACTERS = 5_000_000  # of one text, every word of which is tagged
WHOLE, FIRST, MIDDLE, LAST = range(4)  # which part of a given word a word is


class Words(NamedTuple):
    """A list of words counts as the text that spaces join them to."""

    tokens: Ragged  # for each word
    spans: Ragged  # for each text, the start and end of each word
    parts: np.ndarray  # for each word


def as_text(given: str | Sequence[str]) -> str:
    return given if isinstance(given, str) else " ".join(given)


def check_length(count: int, where: str) -> None:
    if count > MAX_CHARACTERS:
        raise UserError(
            f"{where}: a text to tag may have {MAX_CHARACTERS:,} characters, and this has {count:,}; split it"
        )


def find_words(framer: Framer, rules: WordRules, texts: Sequence[str | Sequence[str]], in_pieces: bool) -> Words:
    """With `in_pieces`, a given word of a script without spaces is split as running text is."""
    for text in map(as_text, texts):
        check_length(len(text), f"the row that begins {text[:40]!r}")
    backend = None if rules.by_itself else framer.tokenizer.backend
    running = [text for text in texts if isinstance(text, str)] if backend else []
    encodings = iter(backend.encode_batch(running, add_special_tokens=False) if backend and running else ())
    distinct: dict[str, int] = {}
    own: list[Ragged] = []  # the tokens of the texts that are tokenized as they stand
    rows: list[int] = []  # for each word, its place in `distinct`, or from -1 down that in `own`
    spans, parts, taken = [], [], 0
    for given in texts:
        text = as_text(given)
        encoding, part = next(encodings) if backend and isinstance(given, str) else None, None
        if not isinstance(given, str):
            found, part = _given(given, rules if in_pieces else None)
        else:
            found = (
                tokenizer_words(text, encoding) if encoding and rules.splitting == "tokenizer" else rules.split(text)
            )
        if encoding is not None:
            found, tokens = _as_they_stand(text, found, encoding)
            rows += range(-1 - taken, -1 - taken - len(found), -1)
            own.append(tokens)
            taken += len(found)
        else:  # BPE's tokens differ after a space.
            words = (f" {text[start:end]}" if at else text[start:end] for at, (start, end) in enumerate(found))
            rows += [distinct.setdefault(word, len(distinct)) for word in words]
        spans.append(found)
        parts += part or [WHOLE] * len(found)
    index = np.array(rows, np.int64)
    tokens = Ragged.join([framer.encode(list(distinct)), *own]).take(
        np.where(index < 0, len(distinct) - 1 - index, index)
    )
    flat = np.array(list(itertools.chain.from_iterable(spans)), np.int32).reshape(-1, 2)
    return Words(tokens, Ragged.cut(flat, np.array(list(map(len, spans)), np.int64)), np.array(parts, np.int32))


def _given(words: Sequence[str], rules: WordRules | None) -> tuple[list[Span], list[int] | None]:
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    if rules is None or (rules.splitting != "characters" and all(map(str.isascii, words))):
        return [(start, start + len(word)) for start, word in zip(starts, words, strict=False)], None
    spans, parts = [], []
    for start, pieces in zip(starts, map(rules.pieces, words), strict=False):
        spans += [(start + first, start + stop) for first, stop in pieces]
        parts += [FIRST, *[MIDDLE] * (len(pieces) - 2), LAST] if pieces[1:] else [WHOLE]
    return spans, parts


def _as_they_stand(text: str, words: list[Span], encoding: Any) -> tuple[list[Span], Ragged]:
    """Gives each token to the word that it begins in. A word that lies within a token joins the word before it."""
    if not words or not len(encoding):
        return words, Ragged.cut(np.zeros(0, np.int32), np.zeros(len(words), np.int64))
    spans, offsets, groups = np.array(words), np.array(encoding.offsets), np.array(encoding.word_ids, float)
    owners = np.searchsorted(spans[:, 1], offsets[:, 0], "right")
    # White space goes with the word before it, unless the tokenizer counts it to the next.
    is_blank = offsets[:, 1] <= spans[np.minimum(owners, len(spans) - 1), 0]
    owners -= is_blank & np.append(groups[:-1] != groups[1:], True)
    owners = np.maximum.accumulate(owners.clip(0, len(spans) - 1))
    counts = np.bincount(owners, minlength=len(spans))
    reach = np.append(0, np.maximum.accumulate(offsets[:, 1]))[np.cumsum(counts)]
    kept = np.flatnonzero((counts > 0) | (reach <= spans[:, 0]))
    merged = np.stack([spans[kept, 0], spans[np.append(kept[1:], len(spans)) - 1, 1]], 1)
    return list(map(tuple, merged.tolist())), Ragged.cut(np.array(encoding.ids, np.int32), counts[kept])
