"""Texts and pairs as a model takes them: cut to length, between the tokenizer's own special tokens."""

import itertools
from collections.abc import Sequence

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged, offsets_of, runs
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.support.errors import UserError


class Framer:
    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self.tokenizer, self.limit = tokenizer, limit
        self._cuts_start = tokenizer.truncation_side == "left"
        self._frames = {texts: tokenizer.template(texts) for texts in (1, 2)}

    @property
    def lead(self) -> int:
        """The number of special tokens before a text."""
        return len(list(itertools.takewhile(lambda slot: slot[0] is not None, self._frames[1])))

    def room(self, texts: int = 1) -> int:
        """The tokens that a sequence has for its texts."""
        special = len(self._frames[texts]) - texts
        if self.limit < special + texts:
            raise UserError(f"data.seq_length must be at least {special + texts} to hold any text; got {self.limit}")
        return self.limit - special

    def encode(self, texts: Sequence[str], limit: int | None = None) -> Ragged:
        ids, ends = self.tokenizer.encode(list(texts), limit=limit)
        return Ragged.cut(ids.astype(np.int32), np.diff(ends, prepend=0))

    def encode_start(self, texts: Sequence[str]) -> Ragged:
        """Tokenizes of a long text only as much as `frame` can keep, and a margin."""
        return self.encode(texts, self.limit)

    def frame_texts(self, *columns: Sequence[str]) -> Examples:
        """Tokenizes and frames each row of one text, or of two."""
        texts = [self.encode_start(column) for column in columns]
        whole = [text.lengths.copy() for text in texts]
        if len(texts) == 2 and self.room(2) % 2:
            # The longer text keeps the odd token. Where both overflow, only their whole lengths tell which that is.
            rows = np.flatnonzero(np.minimum(*whole) > self.limit)
            for lengths, column in zip(whole, columns, strict=True):
                lengths[rows] = self.encode([column[row] for row in rows.tolist()]).lengths
        return self.frame(*texts, whole=whole)

    def frame(self, *texts: Ragged, whole: list[np.ndarray] | None = None) -> Examples:
        """One example of one sequence for each row of one text, or of two, whose uncut lengths may be given."""
        whole = whole or [text.lengths for text in texts]
        kept = _lengths_that_fit(whole, self.room(len(texts)))
        frame = self._frames[len(texts)]
        lengths = np.sum(kept, 0) + len(frame) - len(texts)
        offsets = offsets_of(lengths)
        ids, types = np.empty(offsets[-1], np.int32), np.zeros(offsets[-1], np.int8)
        at, upcoming = offsets[:-1], zip(texts, kept, strict=True)
        for token, token_type in frame:
            if token is None:
                text, length = next(upcoming)
                if (lost := text.lengths - length).any():
                    starts = text.offsets[:-1] + (0 if self._cuts_start else length)
                    text = Ragged.cut(np.delete(text.values, runs(starts, lost)), length)
                places = runs(at, length)
                ids[places], at = text.values, at + length
                if token_type:
                    types[places] = token_type
            else:
                ids[at], types[at], at = token, token_type, at + 1
        cut = Ragged.cut(np.sum(kept, 0) < np.sum(whole, 0))
        return Examples(ids=Ragged(ids, offsets), types=Ragged(types, offsets), lengths=Ragged.cut(lengths), cut=cut)


def _lengths_that_fit(lengths: list[np.ndarray], room: int) -> list[np.ndarray]:
    """The longer text of a pair gives way first. Where both must, it keeps the odd token, as in transformers."""
    if len(lengths) == 1:
        return [np.minimum(lengths[0], room)]
    first, second = lengths
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    return [np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)]
