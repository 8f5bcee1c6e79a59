"""Turns texts into ids by the quickest way that gives transformers' ids."""

import json
import re
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from bert_engine.data.tokenizers.backend import backend_from_rules, each_ids, lift_limits, steps_digest
from bert_engine.data.tokenizers.fast import FastEncoder
from bert_engine.data.tokenizers.long_texts import encode_in_windows
from bert_engine.data.tokenizers.packed import PackedIds, pack_ids, replace_rows
from bert_engine.data.tokenizers.settings import TokenizerSettings

_FAST_AFTER_CHARACTERS = 1 << 17
_FEWEST_FAST_CHARACTERS = 64  # Below this, the library is done before a call through ctypes has begun.


class TextEncoder:
    """It encodes with `backend`, or else with `in_python`, a tokenizer of transformers that has none."""

    def __init__(self, settings: TokenizerSettings, backend: Any, in_python: Any) -> None:
        self._backend, self._in_python, self._unknown = backend, in_python, settings.special.unk
        self._reserved = np.zeros(settings.vocab_size, dtype=bool)
        self._reserved[settings.reserved_ids] = True
        self._lock = threading.Lock()
        self._characters_to_wait = max(_FAST_AFTER_CHARACTERS, 4 * settings.vocab_size) if backend else 0
        self.fast: FastEncoder | None = None

    def token(self, index: int) -> str:
        return (self._backend.id_to_token if self._backend else self._in_python.convert_ids_to_tokens)(index) or ""

    def ids(self, text: str) -> list[int]:
        if self._backend:
            return lift_limits(self._backend).encode(text, add_special_tokens=False).ids
        with self._lock:  # It may have parts that only one thread can use, such as MeCab.
            return self._in_python.encode(text, add_special_tokens=False, verbose=False)

    def encode(self, texts: Sequence[str]) -> PackedIds:
        """A reserved token, such as [SEP], stays text where a text spells it."""
        characters = sum(map(len, texts))
        if self._characters_to_wait > 0:
            self._count_towards_fast(characters)
        by_library = partial(encode_in_windows, self._by_library)
        fast = self.fast if characters >= _FEWEST_FAST_CHARACTERS else None
        packed = fast.encode(texts, by_library) if fast else by_library(texts)
        reserved = self._reserved.take(packed.ids)
        if not reserved.any():
            return packed
        typed = np.unique(packed.counts.cumsum().searchsorted(np.flatnonzero(reserved), side="right"))
        return replace_rows(packed, typed, encode_in_windows(self._as_text, [texts[row] for row in typed.tolist()]))

    def encode_with_offsets(self, texts: Sequence[str]) -> tuple[PackedIds, np.ndarray]:
        encodings = lift_limits(self._backend).encode_batch(texts, add_special_tokens=False)
        for row, one in enumerate(encodings):
            if self._reserved[one.ids].any() and self._literal:
                encodings[row] = self._literal.encode(texts[row], add_special_tokens=False)
        offsets = np.fromiter(chain.from_iterable(chain.from_iterable(one.offsets for one in encodings)), np.int32)
        return pack_ids(one.ids for one in encodings), offsets.reshape(-1, 2)

    def _count_towards_fast(self, characters: int) -> None:
        """The fast encoder is set up once the library would have taken as long over the texts as that takes."""
        with self._lock:
            if 0 < self._characters_to_wait <= characters and steps_digest(self._backend):
                self.fast = FastEncoder.of(lift_limits(self._backend))
            self._characters_to_wait -= characters

    def _by_library(self, texts: Sequence[str]) -> PackedIds:
        return pack_ids(each_ids(lift_limits(self._backend), texts) if self._backend else map(self.ids, texts))

    def _as_text(self, texts: Sequence[str]) -> PackedIds:
        if self._literal:
            return pack_ids(map(self._spell_out, each_ids(self._literal, texts)))
        names = [self.token(index) for index in np.flatnonzero(self._reserved).tolist()]
        inside = re.compile("|".join(f"(?<={re.escape(name[0])})(?={re.escape(name[1:])})" for name in names))
        each = ([index for part in inside.split(text) for index in self.ids(part)] for text in texts)
        return pack_ids(map(self._spell_out, each))

    @cached_property
    def _literal(self) -> Any:
        """A copy of the backend that does not look for the reserved tokens, if it can be copied."""
        if not steps_digest(self._backend):
            return None
        rules = json.loads(lift_limits(self._backend).to_str())
        for token in rules["added_tokens"]:
            token["special"] = bool(self._reserved[token["id"]])
        copy = backend_from_rules(rules)
        copy.encode_special_tokens = True
        return copy

    def _spell_out(self, ids: list[int]) -> list[int]:
        """A SentencePiece model has "<s>" in its own vocabulary, and finds it in text whatever it is told."""
        spelled = []
        for index in ids:
            if self._reserved[index]:
                letters = map(self._letter_id, self.token(index))
                spelled += [letter for letter in letters if letter is not None and not self._reserved[letter]]
            else:
                spelled.append(index)
        return spelled

    def _letter_id(self, letter: str) -> int | None:
        if not self._backend:
            return self._in_python.convert_tokens_to_ids(letter)
        index = self._backend.token_to_id(letter)
        return self._unknown if index is None else index
