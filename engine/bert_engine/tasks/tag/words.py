"""Finds each word's tokens, and splits a sentence that is too long into windows between its words."""

import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged, offsets_of, runs
from bert_engine.data.examples.framing import Framer
from bert_engine.support.errors import UserError

NO_TOKEN = -1


def tokenize_words(framer: Framer, sentences: Sequence[Sequence[str]]) -> Ragged:
    """A row for each word, with the tokens that it has in running text: BPE's differ after a space."""
    distinct: dict[str, int] = {}
    spaced = (f" {word}" if place else word for words in sentences for place, word in enumerate(words))
    codes = np.fromiter((distinct.setdefault(word, len(distinct)) for word in spaced), np.int64)
    return framer.encode(list(distinct)).take(codes)


def find_words(framer: Framer, texts: Sequence[str | Sequence[str]]) -> tuple[Ragged, Ragged]:
    """The tokens of each word, and for each text its words' spans. A list of words counts as joined by spaces."""
    running = [text for text in texts if isinstance(text, str)]
    if running and framer.tokenizer.backend is None:
        raise UserError("this model's tokenizer does not tell where its tokens lie; give each text as a list of words")
    encodings = iter(framer.tokenizer.backend.encode_batch(running, add_special_tokens=False) if running else ())
    listed = tokenize_words(framer, [text for text in texts if not isinstance(text, str)])
    given = (listed[word].tolist() for word in range(len(listed)))
    tokens: list[list[int]] = []
    spans = []
    for text in texts:
        if isinstance(text, str):
            spans.append(_split_text(text, next(encodings), tokens))
        else:
            starts = itertools.accumulate((len(word) + 1 for word in text), initial=0)
            spans.append([(start, start + len(word)) for start, word in zip(starts, text, strict=False)])
            tokens += itertools.islice(given, len(text))
    flat = np.array([span for text in spans for span in text], np.int64).reshape(-1, 2)
    return Ragged.of(tokens), Ragged.cut(flat, np.array([len(text) for text in spans]))


def _split_text(text: str, encoding: Any, tokens: list[list[int]]) -> list[tuple[int, int]]:
    """The span of each word as the tokenizer finds them. Their tokens are added to `tokens`."""
    spans: list[tuple[int, int]] = []
    last = None
    for token, word, (start, end) in zip(encoding.ids, encoding.word_ids, encoding.offsets, strict=True):
        if word != last or not spans or _leaves_punctuation(text, spans[-1], start):
            tokens.append([])
            spans.append((start, end))
        tokens[-1].append(token)
        spans[-1], last = (spans[-1][0], max(end, spans[-1][1])), word
    return spans


def _leaves_punctuation(text: str, word: tuple[int, int], start: int) -> bool:
    """SentencePiece ends a word at a space alone, which would make the comma of "Paris," part of the place."""
    if not 0 < word[1] <= start < len(text) or not text[slice(*word)].strip():
        return False
    before, after = (unicodedata.category(character)[0] for character in text[start - 1 : start + 1])
    return "P" in (before, after) and (before in "LN" or after in "LN")


def in_windows(framer: Framer, words: Ragged, sentences: np.ndarray) -> Examples:
    """One example for each window, from the tokens of each word and the number of words of each sentence.

    `places` has each word's first token within its window, and `opens` tells the first window of a sentence.
    """
    room = framer.room()
    lengths = np.minimum(words.lengths, room)  # A word is known by its first token, so the longest may lose others.
    words = Ragged.cut(words.values[runs(words.offsets[:-1], lengths)], lengths)
    by_sentence = Ragged.cut(lengths, sentences)
    windows = [[count] for count in sentences.tolist()]
    for sentence in np.flatnonzero(words.grouped(sentences).lengths > room).tolist():
        windows[sentence] = _split(by_sentence[sentence], room)
    split = Ragged.of(windows, np.int64)
    texts = words.grouped(split.values)
    places = words.offsets[:-1] - np.repeat(texts.offsets[:-1], split.values) + framer.lead
    return Examples(
        framer.frame(texts),
        places=Ragged.cut(np.where(lengths, places, NO_TOKEN).astype(np.int32), split.values),
        opens=Ragged.cut(runs(0, split.lengths) == 0),
    )


def sentence_lengths(examples: Examples) -> np.ndarray:
    """In words. A held-out window may have lost the one that opened its sentence."""
    starts = np.union1d([0], np.flatnonzero(examples["opens"].values))
    return np.diff(examples["places"].offsets[[*starts, examples.count]])


def _split(lengths: np.ndarray, room: int) -> list[int]:
    """The number of words in each window. They are about equally long, so that none is left without context."""
    offsets, counts, start = offsets_of(lengths), [], 0
    while start < len(lengths):
        left = offsets[-1] - offsets[start]
        aim = offsets[start] + left / max(1, -(-left // room))
        last_that_fits = np.searchsorted(offsets, offsets[start] + room, "right") - 1
        stop = last_that_fits if left <= room else min(np.searchsorted(offsets, aim), last_that_fits)
        counts.append(int(stop - start))
        start += counts[-1]
    return counts
