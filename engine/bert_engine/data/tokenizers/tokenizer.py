"""A tokenizer of transformers, as training and prediction use it."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bert_engine.data.tokenizers import cache
from bert_engine.data.tokenizers.backend import SAMPLE_TEXT, backend_of, steps_digest
from bert_engine.data.tokenizers.encoding import TextEncoder
from bert_engine.data.tokenizers.long_texts import encode_kept_part
from bert_engine.data.tokenizers.reading import auto_tokenizer, find_tokenizer, read_tokenizer
from bert_engine.data.tokenizers.saving import save_tokenizer, update_settings
from bert_engine.data.tokenizers.settings import Template, TokenizerSettings
from bert_engine.data.tokenizers.special import USUAL_NAMES, SpecialIds
from bert_engine.support.errors import UserError

__all__ = ["SpecialIds", "Tokenizer", "load_tokenizer"]

_PROBE_TOKENS = 500


class CachedSource(NamedTuple):
    """The files of a tokenizer that is in the cache, and its key there."""

    path: Path
    masked_lm: bool
    key: str


class Tokenizer:
    """`backend` is the Rust part of transformers' tokenizer, which one that is written in Python lacks."""

    def __init__(
        self, name: str, settings: TokenizerSettings, backend: Any, original: Any, source: CachedSource | None = None
    ) -> None:
        """`original` is transformers' object, or None if it has not been read from `source` yet."""
        self.name, self.backend = name, backend
        self._settings, self._original, self._source = settings, original, source
        self._encoder = TextEncoder(settings, backend, None if backend else original)
        self.vocab_size, self.special = settings.vocab_size, settings.special
        self.truncation_side, self.padding_side = settings.truncation_side, settings.padding_side
        self.model_max_length = settings.model_max_length  # A huge number stands for no limit, as in transformers.
        self.model_input_names = settings.model_input_names
        self.mask_token = self.token(self.special.mask)
        self.is_special = np.zeros(self.vocab_size, dtype=bool)
        self.is_special[settings.special_ids] = True

    @classmethod
    def from_transformers(cls, tokenizer: Any, name: str, masked_lm: bool = True) -> "Tokenizer":
        return cls(name, TokenizerSettings.of(tokenizer, name, masked_lm), backend_of(tokenizer), tokenizer)

    @property
    def transformers(self) -> Any:
        """That library's own object. Getting it may import the library, which takes seconds."""
        original = self._read_original()
        self._source = None  # The caller may change it, so the cache no longer stands for it.
        return original

    def template(self, texts: int = 1) -> Template:
        """Returns the id and type of each special token around one text or two, with None for a text's id."""
        return self._settings.templates[texts - 1]

    def get_vocab(self) -> dict[str, int]:
        return (self.backend or self.transformers).get_vocab()

    def token(self, index: int) -> str:
        return self._encoder.token(index)

    def ids(self, text: str) -> list[int]:
        """Returns transformers' ids of a short text, without special tokens around it."""
        return self._encoder.ids(text)

    def encode(self, texts: Sequence[str], limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids of all texts end to end, and where each text ends. A typed cls, sep, pad or mask stays text.

        With `limit`, the far end of a very long text is not read: more than `limit` of its tokens are returned, and
        the `limit` of them that truncation keeps are those of the whole text. Several threads may call this at once.
        """
        if limit is None:
            ids, counts = self._encoder.encode(texts)
        else:
            ids, counts = encode_kept_part(self._encoder.encode, texts, limit, self.truncation_side)
        return ids, counts.cumsum()

    def encode_with_offsets(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the ids, the first and the end character of each, and where each text ends. It needs a `backend`."""
        (ids, counts), offsets = self._encoder.encode_with_offsets(texts)
        return ids, offsets, counts.cumsum()

    def encode_prompt(self, text: str) -> list[int]:
        """Returns one sequence for a model, in which [MASK] and <mask> stand for the mask token."""
        masks = "|".join(map(re.escape, [self.mask_token, *USUAL_NAMES["mask"]]))
        ids, ends = self.encode(re.split(rf"\s*(?:{masks})", text))
        return [self.special.cls, *np.insert(ids, ends[:-1], self.special.mask).tolist(), self.special.sep]

    def decode(self, ids: Sequence[int]) -> str:
        if self.backend:
            return self.backend.decode(list(ids), skip_special_tokens=False).strip()
        return self.transformers.decode(list(ids), clean_up_tokenization_spaces=False).strip()

    @cached_property
    def fingerprint(self) -> str:
        """It is equal for tokenizers that give the same ids, wherever they were loaded from. Runs store it."""
        added = self.backend.get_added_tokens_decoder() if self.backend else self.transformers.added_tokens_decoder
        essence: list[Any] = [self.special, self._settings.split_special_tokens]
        essence += [
            (index, one.content, one.lstrip, one.rstrip, one.single_word) for index, one in sorted(added.items())
        ]
        if steps := steps_digest(self.backend):
            essence.append(steps)
        else:  # Its rules are code, which shows only in what it does.
            tokens = sorted(self.get_vocab().items())
            words = "".join(token for token, _ in tokens[:: len(tokens) // _PROBE_TOKENS + 1])
            probes = [SAMPLE_TEXT, *re.findall(".{1,40}", words + words.upper())]
            essence += [tokens, list(map(self.ids, probes))]
        return hashlib.sha256(json.dumps(essence, sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path, max_length: int | None = None) -> None:
        """Writes the files from which `AutoTokenizer` and `load_tokenizer` get these very ids.

        A model's config.json has a say in how they are read, so it should be there first.
        """
        folder.mkdir(parents=True, exist_ok=True)
        key = cache.saving_key(self._source.key, folder) if self._source else None
        if files := cache.read_entry(key):
            for name, content in files.items():
                (folder / name).write_bytes(content)
        else:
            written = save_tokenizer(self._read_original(), folder, partial(self._is_in, folder))
            if key and all(path.parent == folder for path in written):
                cache.write_entry(key, {path.name: path.read_bytes() for path in written})
        if max_length is not None:
            update_settings(folder, {"model_max_length": max_length})

    def _read_original(self) -> Any:
        if self._original is None and self._source:
            original = read_tokenizer(self._source.path, self.name)
            if Tokenizer.from_transformers(original, self.name, self._source.masked_lm).fingerprint != self.fingerprint:
                raise UserError(f"the tokenizer {self.name} has changed since it was loaded")
            self._original = original
        return self._original

    def _is_in(self, folder: Path) -> bool:
        """Returns whether `AutoTokenizer` reads this tokenizer there."""
        try:
            other = Tokenizer.from_transformers(auto_tokenizer(folder), self.name, masked_lm=False)
        except ValueError:
            return False
        ours, theirs = ([index for index, _ in one.template()] for one in (self, other))
        return other.fingerprint == self.fingerprint and ours == theirs


def load_tokenizer(source: str | Path, masked_lm: bool = True) -> Tokenizer:
    """Loads a Hugging Face name or folder, a run's folder, a vocab.txt or a tokenizer.json.

    Files that were loaded on this machine before are loaded without importing transformers.
    """
    path, name = find_tokenizer(source).absolute(), str(source)
    key = cache.reading_key(path, masked_lm)
    if key and (cached := cache.find_backend(key)):
        return Tokenizer(name, *cached, None, CachedSource(path, masked_lm, key))
    original = read_tokenizer(path, name)
    settings, backend = TokenizerSettings.of(original, name, masked_lm), backend_of(original)
    if key and key == cache.reading_key(path, masked_lm) and cache.keep_backend(key, settings, original):
        return Tokenizer(name, settings, backend, original, CachedSource(path, masked_lm, key))
    return Tokenizer(name, settings, backend, original)
