"""Hands a tokenizer's tables to csrc/tokenizer/, and batches of texts."""

import json
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from bert_engine.data.tokenizers.backend import each_ids, probe_texts
from bert_engine.data.tokenizers.fast.characters import Characters
from bert_engine.data.tokenizers.fast.known import is_known
from bert_engine.data.tokenizers.fast.library import Strings, load_library
from bert_engine.data.tokenizers.packed import Encode, PackedIds, pack_ids, replace_rows
from bert_engine.support.machine import usable_cores

MOST_CLUSTERS = 1 << 17  # This bounds the table's memory, and the time that random characters can take.
_UNKNOWN_BYTES = 1 << 16
_ABSENT, _DECLINE = -1, -2
_RULES_OF_TOKENS = ("special", "single_word", "lstrip", "rstrip")


class FastEncoder:
    """It may be called from several threads, and uses all cores for a large batch."""

    @classmethod
    def of(cls, backend: Any) -> "FastEncoder | None":
        """Returns None unless all the settings of this `tokenizers.Tokenizer` are known."""
        rules = json.loads(backend.to_str())
        normalize = Characters(backend).normalize
        # An added token of which the normalizer leaves nothing is found everywhere.
        if not is_known(rules) or not all(normalize(token["content"]) for token in rules["added_tokens"]):
            return None
        if not load_library():
            return None
        fast, probes = cls(backend, rules), probe_texts(backend)

        def by_library(texts: Sequence[str]) -> PackedIds:
            return pack_ids(each_ids(backend, texts))

        # A backend may have state that its rules do not show, such as tokens that an earlier normalizer prepared.
        return fast if np.array_equal(fast.encode(probes, by_library).ids, by_library(probes).ids) else None

    def __init__(self, backend: Any, rules: dict[str, Any]) -> None:
        self._library, self._characters, self._cores = load_library(), Characters(backend), usable_cores()
        splitting = rules["pre_tokenizer"]
        is_bounded = any(step["type"] == "Split" for step in splitting.get("pretokenizers", ()))
        self._handle = self._library.new_encoder(splitting.get("add_prefix_space", False), is_bounded)
        weakref.finalize(self, self._library.delete_encoder, self._handle).atexit = False  # A daemon may still use it.
        self._clusters = 0
        self._set_model(rules["model"])
        self._add_tokens(rules["added_tokens"])
        self._define([bytes([code]) for code in range(128)])

    def encode(self, texts: Sequence[str], otherwise: Encode) -> PackedIds:
        """Encodes the texts, and has `otherwise` encode those that it declines."""
        strings = _strings(texts)
        ids, counts = np.empty(strings.size + len(texts), np.uint32), np.empty(len(texts), np.int64)
        unknown = np.empty(_UNKNOWN_BYTES, np.uint8)
        size = self._library.encode(self._handle, strings, self._cores, ids, counts, unknown, len(unknown))
        if size < 0:
            raise MemoryError("out of memory while tokenizing")
        declined = np.flatnonzero(counts == _ABSENT)
        counts[declined] = 0
        packed = PackedIds(ids[: counts.sum()].copy(), counts)
        if not declined.size:
            return packed
        rest = [texts[row] for row in declined.tolist()]
        if size and self._clusters < MOST_CLUSTERS:
            self._define(unknown[: size - 1].tobytes().split(b"\xff"))
            return replace_rows(packed, declined, self.encode(rest, otherwise))
        return replace_rows(packed, declined, otherwise(rest))

    def _define(self, clusters: list[bytes]) -> None:
        results, categories, joins = zip(*(self._characters.describe(one.decode()) for one in clusters), strict=True)
        tables = map(Strings, (clusters, results, categories))
        self._library.define_clusters(self._handle, *tables, np.array(joins, np.uint8))
        self._clusters += len(clusters)

    def _set_model(self, model: dict[str, Any]) -> None:
        vocab = model["vocab"]
        if model["type"] == "WordPiece":
            prefix, longest = model["continuing_subword_prefix"].encode(), model["max_input_chars_per_word"]
            ids, unknown = _numbers(vocab.values()), vocab[model["unk_token"]]
            self._library.set_wordpiece(self._handle, _strings(vocab), ids, prefix, unknown, longest)
        elif model["type"] == "BPE":
            bytes_ = _numbers(vocab.get(letter, _ABSENT) for letter in _byte_letters())
            merges = _numbers(vocab[token] for left, right in model["merges"] for token in (left, right, left + right))
            self._library.set_byte_pairs(self._handle, bytes_, merges, len(model["merges"]))
        else:
            tokens, scores = _strings(token for token, _ in vocab), np.array([score for _, score in vocab], np.float64)
            self._library.set_unigram(self._handle, tokens, scores, model["unk_id"])

    def _add_tokens(self, added: list[dict[str, Any]]) -> None:
        """Plain added tokens, such as ModernBERT's runs of spaces, get their ids. Any other has its text declined."""
        raw = [token["content"] for token in added if not token["normalized"]]
        self._library.add_tokens(self._handle, _strings(raw), _numbers(_DECLINE for _ in raw), False)
        tokens = [token for token in added if token["normalized"]]
        forms = [self._characters.normalize(token["content"]) for token in tokens]
        counts = Counter(forms)
        ids = _numbers(
            _DECLINE if counts[form] > 1 or any(map(token.get, _RULES_OF_TOKENS)) else token["id"]
            for token, form in zip(tokens, forms, strict=True)
        )
        self._library.add_tokens(self._handle, _strings(forms), ids, True)


def _strings(texts: Iterable[str]) -> Strings:
    return Strings(list(map(str.encode, texts)))


def _numbers(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int32)


def _byte_letters() -> list[str]:
    """A byte-level vocabulary spells the printable bytes as themselves, and the others, in order, from U+0100 on."""
    alphabet = set(ByteLevel.alphabet())
    others = iter(sorted(letter for letter in alphabet if ord(letter) > 0xFF))
    return [chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)]
