"""Turns pieces of text into the pairs of next-sentence prediction: cls A sep B sep."""

from typing import NamedTuple

import numpy as np

from bert_engine.data.batches.randomness import below, draw, uniform
from bert_engine.data.batches.rows import Rows
from bert_engine.data.store.tokens import TokenStore
from bert_engine.data.tokenizers.tokenizer import SpecialIds
from bert_engine.data.tokenizers.words import Boundaries

IS_NEXT, IS_RANDOM = 0, 1  # As in Hugging Face's BertForPreTraining.
_CANDIDATES = np.arange(8)
_LOOK_AHEAD = np.arange(64)
_INDEX_BITS = 32


class Pairs(NamedTuple):
    starts: np.ndarray  # The flat position of each pair's cls.
    labels: np.ndarray
    second: np.ndarray  # The flat positions of token type 1: each B with its sep.


class PairMaker:
    def __init__(self, store: TokenStore, special: SpecialIds, boundaries: Boundaries) -> None:
        self._store, self._special, self._boundaries = store, special, boundaries

    def make(self, rows: Rows, keys: np.ndarray) -> Pairs:
        """Changes `rows.ids` in place. B's last token makes room for the sep; a piece of under three stays single."""
        seq_length = rows.ids.shape[1]
        ids = rows.ids.reshape(-1)
        lots = draw(keys[:, None], np.arange(seq_length)).reshape(-1)
        starts, ends = np.flatnonzero(rows.opens), np.flatnonzero(ids == self._special.sep)
        long_enough = ends - starts > 3
        starts, ends = starts[long_enough], ends[long_enough]
        if not len(starts):
            return Pairs(starts, starts, starts)

        cuts, kinds = self._choose_cuts(rows, lots, starts)
        lengths = ends - 1 - cuts
        origins = rows.origins[cuts // seq_length, cuts % seq_length - 1]
        elsewhere, found = self._choose_elsewhere(lots[starts], origins, lengths, kinds, seq_length)
        is_random = found & (uniform(lots[ends]) < 0.5)

        ids[_ranges(cuts + 1, lengths)] = self._store.ids[_ranges(np.where(is_random, elsewhere, origins), lengths)]
        ids[cuts] = self._special.sep
        return Pairs(starts, np.where(is_random, IS_RANDOM, IS_NEXT), _ranges(cuts + 1, lengths + 1))

    def _choose_cuts(self, rows: Rows, lots: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each B begins: at a random sentence, or in a piece that has none at a random word."""
        ids = rows.ids.reshape(-1)
        text = ~(rows.opens | rows.filler).reshape(-1) & (ids != self._special.sep)
        places = np.flatnonzero(text[:-2] & text[1:-1] & text[2:]) + 1
        kinds = self._boundaries.kind(ids[places - 1], ids[places])
        # One integer orders the places by kind, then by lot, and carries their index.
        order = (kinds << 60) | (below(lots[places], 1 << 28) << _INDEX_BITS) | np.arange(len(places))
        best = np.maximum.reduceat(order, np.searchsorted(places, starts)) & ((1 << _INDEX_BITS) - 1)
        return places[best], kinds[best]

    def _choose_elsewhere(
        self, keys: np.ndarray, origins: np.ndarray, lengths: np.ndarray, kinds: np.ndarray, seq_length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where in the store a wrong B of each length begins, and whether one was found.

        It is from another document if possible, and begins at the same kind of place as the true one, so that only
        its meaning gives it away.
        """
        ids, offsets = self._store.ids, self._store.offsets
        bits = draw(keys[:, None], _CANDIDATES)
        documents = np.searchsorted(offsets, below(bits, len(ids)), side="right") - 1
        first, last = offsets[documents] + 1, offsets[documents + 1] - 1 - lengths[:, None]
        places = first + below(draw(bits, 0), np.maximum(last - first + 1, 1))
        other = (origins[:, None] < offsets[documents]) | (origins[:, None] >= offsets[documents + 1])
        far = np.abs(places - origins[:, None]) > seq_length + len(_LOOK_AHEAD)
        merit = (last >= first) * np.where(other, 2, far)

        each = np.arange(len(keys))
        best = each, merit.argmax(axis=1)
        ahead = np.minimum(places[best][:, None] + _LOOK_AHEAD, np.maximum(last, first)[best][:, None])
        likeness = np.minimum(self._boundaries.kind(ids[ahead - 1], ids[ahead]), kinds[:, None])
        return ahead[each, likeness.argmax(axis=1)], merit[best] > 0


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each pair, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
