"""Texts and pairs as a model takes them: cut to length, between the tokenizer's own special tokens."""

import itertools
from collections.abc import Sequence

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged, offsets_of, runs
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.support.errors import UserError

_CHARACTERS_A_TOKEN = 32


class Framer:
    """`cut` counts the sequences that lost tokens."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self.tokenizer, self.limit, self.cut = tokenizer, limit, 0
        self._cuts_start = tokenizer.transformers.truncation_side == "left"
        self._frames = {texts: _find_frame(tokenizer, texts) for texts in (1, 2)}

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

    def encode(self, texts: Sequence[str]) -> Ragged:
        ids, ends = self.tokenizer.encode(list(texts))
        return Ragged.cut(ids.astype(np.int32), np.diff(ends, prepend=0))

    def encode_start(self, texts: Sequence[str]) -> Ragged:
        """Of a long text only as much as `frame` can keep, and a margin: tokens take many times a text's memory."""
        size = _CHARACTERS_A_TOKEN * self.limit
        return self.encode([text if len(text) <= size else self._enough_of(text, size) for text in texts])

    def _enough_of(self, text: str, size: int) -> str:
        part = text[-size:] if self._cuts_start else text[:size]
        enough = size >= len(text) or len(self.tokenizer.ids(part)) > 2 * self.limit
        return part if enough else self._enough_of(text, 4 * size)

    def frame(self, *texts: Ragged) -> Examples:
        """One example of one sequence for each row of one text, or of two."""
        whole = [text.lengths for text in texts]
        kept = _lengths_that_fit(whole, self.room(len(texts)))
        self.cut += int(np.count_nonzero(sum(kept) < sum(whole)))
        frame = self._frames[len(texts)]
        lengths = np.sum(kept, 0) + len(frame) - len(texts)
        offsets = offsets_of(lengths)
        ids, types = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.int8)
        at, upcoming = offsets[:-1], zip(texts, kept, strict=True)
        for token, token_type in frame:
            if token is None:
                text, length = next(upcoming)
                starts, places = text.offsets[1:] - length if self._cuts_start else text.offsets[:-1], runs(at, length)
                ids[places], types[places], at = text.values[runs(starts, length)], token_type, at + length
            else:
                ids[at], types[at], at = token, token_type, at + 1
        return Examples(ids=Ragged(ids, offsets), types=Ragged(types, offsets), lengths=Ragged.cut(lengths))


def _find_frame(tokenizer: Tokenizer, texts: int) -> list[tuple[int | None, int]]:
    """The id and the type of each special token in turn, with None for the id in a text's place."""
    probe = tokenizer.transformers(*["a"] * texts, return_special_tokens_mask=True)
    types = probe.get("token_type_ids") or [0] * len(probe["input_ids"])
    slots = zip(probe["input_ids"], types, probe["special_tokens_mask"], strict=True)
    frame: list[tuple[int | None, int]] = []
    seen, per_text = 0, probe["special_tokens_mask"].count(0) // texts
    for token, token_type, special in slots:
        if special or seen % per_text == 0:
            frame.append((token if special else None, token_type))
        seen += not special
    return frame


def _lengths_that_fit(lengths: list[np.ndarray], room: int) -> list[np.ndarray]:
    """The longer text of a pair gives way first. Where both must, it keeps the odd token, as in transformers."""
    if len(lengths) == 1:
        return [np.minimum(lengths[0], room)]
    first, second = lengths
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    return [np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)]
