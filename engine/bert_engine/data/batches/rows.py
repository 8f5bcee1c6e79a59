"""Cuts a token store into rows, shuffled anew in each epoch.

The store is read as a ring. An epoch cuts it into windows of seq_length - 2 ids, from a random place on, and a row is
one window between a cls and a sep. The documents' own frames divide a row into pieces, so no row needs padding.
With weights, each source is a ring with epochs of its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bert_engine.data.batches.mixture import deal
from bert_engine.data.batches.randomness import below, draw, permute
from bert_engine.data.store.tokens import FRAME, SourceSize, TokenStore
from bert_engine.data.tokenizers.tokenizer import SpecialIds


class Rows(NamedTuple):
    ids: np.ndarray  # [rows, seq_length]
    opens: np.ndarray  # [rows, seq_length], true at the cls of each piece of text
    filler: np.ndarray  # [rows, seq_length]
    origins: np.ndarray  # [rows, seq_length - 2], where in the store each column from 1 on comes from


def rows_per_epoch(store: TokenStore, seq_length: int) -> int:
    return -(-len(store.ids) // (seq_length - FRAME))


class RowCutter:
    def __init__(
        self, store: TokenStore, special: SpecialIds, seq_length: int, key: np.ndarray, weights: Sequence[float] | None
    ) -> None:
        self._store, self._special, self._weights = store, special, weights or [1.0]
        rings = store.sections if weights else [SourceSize(store.documents, store.tokens, store.short_document)]
        self._keys = draw(draw(key, 2**62), np.arange(len(rings)))[:, None] if len(rings) > 1 else [key]
        self._bounds = np.cumsum([0, *(ring.size for ring in rings)]).tolist()
        short = min(ring.short_document for ring, weight in zip(rings, self._weights, strict=True) if weight)
        self._window = np.arange(seq_length - FRAME)
        self.rows_per_epoch = rows_per_epoch(store, seq_length)
        # Enough for a row of short documents, with a part of one at either end.
        self.max_pieces = math.ceil(seq_length / (short + FRAME)) + 2

    def cut(self, numbers: np.ndarray) -> Rows:
        """The rows with these numbers, which count on through the epochs."""
        origins = np.empty((len(numbers), len(self._window)), dtype=np.int64)
        for ring, rows, own_numbers in deal(numbers, self._weights):
            origins[rows] = self._places(ring, own_numbers)

        ids = np.empty((len(numbers), len(self._window) + FRAME), dtype=np.int64)
        ids[:, 0], ids[:, -1] = self._special.cls, self._special.sep
        ids[:, 1:-1] = self._store.ids.take(origins)

        # Where a window begins or ends within a frame, one or two special tokens are left with no text between them.
        is_cls, is_sep = ids == self._special.cls, ids == self._special.sep
        framing = is_cls | is_sep
        filler = np.zeros_like(framing)
        filler[:, :-1] = is_cls[:, :-1] & framing[:, 1:]
        filler[:, 1:] |= is_sep[:, 1:] & framing[:, :-1]
        ids[filler] = self._special.pad
        return Rows(ids, is_cls & ~filler, filler, origins)

    def _places(self, ring: int, numbers: np.ndarray) -> np.ndarray:
        start, size = self._bounds[ring], self._bounds[ring + 1] - self._bounds[ring]
        count = -(-size // len(self._window))
        epochs, slots = np.divmod(numbers, count)
        keys = draw(self._keys[ring], epochs)
        firsts = (below(draw(keys, 1), size) + permute(slots, count, draw(keys, 0)) * len(self._window)) % size
        places = firsts[:, None] + self._window
        places[firsts + len(self._window) > size] %= size
        return start + places

    def piece_starts(self, rows: Rows) -> np.ndarray:
        """Flat positions. In the rare row with more than `max_pieces`, the last documents share a piece."""
        starts_filler = rows.filler.copy()
        starts_filler[:, 1:] &= ~rows.filler[:, :-1]
        room = self.max_pieces - np.count_nonzero(starts_filler, axis=1)
        opens = rows.opens
        if (np.count_nonzero(opens, axis=1) > room).any():
            opens = opens & (np.cumsum(opens, axis=1) <= room[:, None])
        return np.flatnonzero(opens | starts_filler)
