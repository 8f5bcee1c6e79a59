"""Chooses the tokens that a model must guess, and hides them."""

import math

import numpy as np

from bert_engine.data.batches.randomness import below, draw, uniform
from bert_engine.data.store.tokens import FRAME
from bert_engine.data.tokenizers.tokenizer import Tokenizer
from bert_engine.data.tokenizers.words import Boundaries

_NEVER = np.iinfo(np.uint64).max
_HIDDEN, _REPLACED = 0.8, 0.1  # The rest stay as they are.


class Masker:
    """Masks `ratio` of each row's ordinary tokens, rounded up or down at random, so that the cap on a row is tight."""

    def __init__(self, tokenizer: Tokenizer, seq_length: int, ratio: float, words: Boundaries | None) -> None:
        self._ordinary = ~tokenizer.is_special
        self._replacements = np.flatnonzero(self._ordinary)
        self._mask_id, self._ratio, self._words = tokenizer.special.mask, ratio, words
        self._columns = np.arange(seq_length)
        self.max_masked = math.ceil(ratio * (seq_length - FRAME))

    def mask(self, ids: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Changes `ids`, of [rows, seq_length], in place. Returns the flat positions and what stood there."""
        allowed = self._ordinary[ids]
        share = self._ratio * np.count_nonzero(allowed, axis=1)
        quota = np.minimum(share + uniform(draw(keys, len(self._columns))), self.max_masked).astype(np.int64)
        lots = draw(keys[:, None], self._columns)
        if self._words is None:
            chosen = _lowest(np.where(allowed, lots, _NEVER), quota)
        else:
            chosen = _whole_words(self._words, ids, allowed, lots, quota)

        positions = np.flatnonzero(chosen)
        labels, own = ids.take(positions), lots.take(positions)
        fate = uniform(draw(own, 0))
        replacements = self._replacements[below(draw(own, 1), len(self._replacements))]
        shown = np.where(fate < _HIDDEN, self._mask_id, np.where(fate < _HIDDEN + _REPLACED, replacements, labels))
        ids.put(positions, shown)
        return positions, labels


def _lowest(lots: np.ndarray, quota: np.ndarray) -> np.ndarray:
    """Each row's `quota` lowest lots. Equal lots are taken together or not at all."""
    return lots < np.sort(lots, axis=1)[np.arange(len(lots)), quota][:, None]


def _whole_words(
    words: Boundaries, ids: np.ndarray, allowed: np.ndarray, lots: np.ndarray, quota: np.ndarray
) -> np.ndarray:
    starts = ~allowed
    starts[:, 1:] |= words.starts_word(ids[:, :-1], ids[:, 1:])
    firsts = np.flatnonzero(starts)
    sizes = np.diff(firsts, append=ids.size)
    # All pieces of a word share the lot of its first.
    lots = np.repeat(lots.take(firsts), sizes).reshape(ids.shape)
    sizes = np.repeat(sizes, sizes).reshape(ids.shape)

    # The word that would pass a row's quota is left, and shorter ones take its place.
    chosen = np.zeros_like(allowed)
    left, rows = quota.copy(), np.flatnonzero(quota)
    while len(rows):
        fitting = allowed[rows] & ~chosen[rows] & (sizes[rows] <= left[rows, None])
        taken = _lowest(np.where(fitting, lots[rows], _NEVER), left[rows])
        counts = np.count_nonzero(taken, axis=1)
        chosen[rows] |= taken
        left[rows] -= counts
        rows = rows[(counts > 0) & (left[rows] > 0)]
    return chosen
