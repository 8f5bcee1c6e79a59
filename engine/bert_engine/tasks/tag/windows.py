"""Splits a sentence that is too long into windows. Each tags some words, and has their neighbours for context."""

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged, offsets_of, runs
from bert_engine.data.examples.framing import Framer

NO_TOKEN = -1
_MOST_CONTEXT = 64  # tokens on each side; a short window has a quarter of its room


def in_windows(framer: Framer, words: Ragged, sentences: np.ndarray) -> Examples:
    """Returns an example for each window, from the tokens of each word and the number of words of each sentence.

    `places` has the first token of each word that the window tags, and `opens` tells a sentence's first window.
    """
    room = framer.room()
    lengths = np.minimum(words.lengths, room)  # A word is known by its first token, so the longest may lose others.
    words = Ragged.cut(words.values[runs(words.offsets[:-1], lengths)], lengths)
    # For each window: its first word, its first word to tag, and the ends of those to tag and of all.
    windows = [[(0, 0, count, count)] for count in sentences.tolist()]
    by_sentence = Ragged.cut(lengths, sentences)
    for sentence in np.flatnonzero(words.grouped(sentences).lengths > room).tolist():
        windows[sentence] = _split(by_sentence[sentence], room)
    counts = np.array(list(map(len, windows)), np.int64)
    bounds = np.array([window for some in windows for window in some], np.int64).reshape(-1, 4)
    first, own, own_end, end = (bounds + np.repeat(by_sentence.offsets[:-1], counts)[:, None]).T
    starts, sizes = words.offsets[first], words.offsets[end] - words.offsets[first]
    places = words.offsets[:-1] - np.repeat(starts, own_end - own) + framer.lead
    return Examples(
        framer.frame(Ragged.cut(words.values[runs(starts, sizes)], sizes)),
        places=Ragged.cut(np.where(lengths, places, NO_TOKEN).astype(np.int32), own_end - own),
        opens=Ragged.cut(runs(0, counts) == 0),
    )


def sentence_windows(examples: Examples) -> np.ndarray:
    """Returns each sentence's first window, and the end. A held-out window may have lost the one that opened it."""
    return np.union1d([0, examples.count], np.flatnonzero(examples["opens"].values))


def sentence_lengths(examples: Examples) -> np.ndarray:
    """Returns them in words."""
    return np.diff(examples["places"].offsets[sentence_windows(examples)])


def _split(lengths: np.ndarray, room: int) -> list[tuple[int, int, int, int]]:
    offsets, windows, start = offsets_of(lengths), [], 0
    context = min(room // 4, _MOST_CONTEXT)

    def last_within(tokens: int) -> int:
        return int(np.searchsorted(offsets, tokens, "right")) - 1

    while start < len(lengths):
        # At either end of the sentence, the room of the context that it lacks goes to the words to tag.
        first = int(np.searchsorted(offsets, min(offsets[start] - context, offsets[-1] - room)))
        first = max(min(first, start), int(np.searchsorted(offsets, offsets[start + 1] - room)))
        end = last_within(offsets[first] + room)
        stop = end if end == len(lengths) else max(start + 1, last_within(offsets[end] - context))
        windows.append((first, start, stop, end))
        start = stop
    return windows
