"""A tokenizer of transformers, as training and prediction use it."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from bert_engine.data.tokenizers import cache
from bert_engine.data.tokenizers.backend import SAMPLE_TEXT, steps_digest
from bert_engine.data.tokenizers.encoding import TextEncoder
from bert_engine.data.tokenizers.long_texts import encode_kept_part
from bert_engine.data.tokenizers.reading import auto_tokenizer, find_tokenizer, read_tokenizer
from bert_engine.data.tokenizers.saving import save_tokenizer, update_settings
from bert_engine.data.tokenizers.settings import Template, TokenizerSettings
from bert_engine.data.tokenizers.special import USUAL_NAMES, SpecialIds
from bert_engine.support.errors import UserError

__all__ = ["SpecialIds", "Tokenizer", "load_tokenizer"]

_PROBE_TOKENS = 500


class Tokenizer:
    """`backend` is the Rust part of transformers' tokenizer, which one that is written in Python lacks."""

    def __init__(
        self, name: str, settings: TokenizerSettings, backend: Any, get_transformers: Callable[[], Any]
    ) -> None:
        self.name, self.backend, self._settings, self._get_transformers = name, backend, settings, get_transformers
        self._encoder = TextEncoder(settings, backend, None if backend else get_transformers())
        self._cache_key: str | None = None
        self.vocab_size, self.special = settings.vocab_size, settings.special
        self.truncation_side, self.padding_side = settings.truncation_side, settings.padding_side
        self.model_max_length = settings.model_max_length  # A huge number stands for no limit, as in transformers.
        self.model_input_names = settings.model_input_names
        self.mask_token = self.token(self.special.mask)
        self.is_special = np.zeros(self.vocab_size, dtype=bool)
        self.is_special[settings.special_ids] = True

    @classmethod
    def from_transformers(cls, tokenizer: Any, name: str, masked_lm: bool = True) -> "Tokenizer":
        settings = TokenizerSettings.of(tokenizer, name, masked_lm)
        return cls(name, settings, tokenizer.backend_tokenizer if tokenizer.is_fast else None, lambda: tokenizer)

    @cached_property
    def transformers(self) -> Any:
        """That library's own object. Getting it may import the library, which takes seconds."""
        self._cache_key = None  # The caller may change it.
        return self._get_transformers()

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
            essence += [
                tokens,
                [self.ids(text) for text in (SAMPLE_TEXT, *re.findall(".{1,40}", words + words.upper()))],
            ]
        return hashlib.sha256(json.dumps(essence, sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path, max_length: int | None = None) -> None:
        """Writes the files from which `AutoTokenizer` and `load_tokenizer` get these very ids.

        A model's config.json has a say in how they are read, so it should be there first.
        """
        folder.mkdir(parents=True, exist_ok=True)
        key = cache.saving_key(self._cache_key, folder)
        if files := cache.read_entry(key):
            for name, content in files.items():
                (folder / name).write_bytes(content)
        else:
            tokenizer = vars(self).get("transformers") or self._get_transformers()
            written = save_tokenizer(tokenizer, folder, partial(self._is_in, folder))
            if key and all(path.parent == folder for path in written):
                cache.write_entry(key, {path.name: path.read_bytes() for path in written})
        if max_length is not None:
            update_settings(folder, {"model_max_length": max_length})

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
    path, name = find_tokenizer(source), str(source)
    key = cache.reading_key(path, masked_lm)

    def read() -> Tokenizer:
        return Tokenizer.from_transformers(read_tokenizer(path, name), name, masked_lm)

    def read_again() -> Any:
        if (again := read()).fingerprint != tokenizer.fingerprint:
            raise UserError(f"the tokenizer {name} has changed since it was loaded")
        return again.transformers

    if cached := cache.find_backend(key):
        tokenizer = Tokenizer(name, *cached, read_again)
        tokenizer._cache_key = key
        return tokenizer
    tokenizer = read()
    is_keyed = cache.are_keyed(tokenizer._get_transformers().vocab_files_names.values())
    is_unchanged = key == cache.reading_key(path, masked_lm)
    if key and is_keyed and is_unchanged and cache.keep_backend(key, tokenizer._settings, tokenizer.backend):
        tokenizer._cache_key = key
    return tokenizer
