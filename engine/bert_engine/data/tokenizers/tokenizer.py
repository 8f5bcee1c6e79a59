"""A tokenizer of transformers, as training uses it."""

import hashlib
import json
import re
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from bert_engine.data.tokenizers.fast import FastEncoder
from bert_engine.data.tokenizers.long_texts import encode_in_windows, encode_kept_part
from bert_engine.data.tokenizers.packed import PackedIds, pack_ids, replace_rows
from bert_engine.data.tokenizers.reading import auto_tokenizer, find_tokenizer, read_tokenizer
from bert_engine.data.tokenizers.special import USUAL_NAMES, SpecialIds, settle_roles

__all__ = ["SpecialIds", "Tokenizer", "load_tokenizer"]

FAST_AFTER_CHARACTERS = 1 << 17
_PROBE = "The Cat's café, ＡＢ 12.5 мой ป่า 東京都に住む 한국어"  # noqa: RUF001
_PROBE_TOKENS = 500
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # It takes tokenizer.json as it is, in transformers 4 and 5.


class Tokenizer:
    """`transformers` is that library's object, and `backend` its Rust part, which one written in Python lacks."""

    def __init__(self, transformers: Any, name: str, masked_lm: bool = True) -> None:
        self.transformers, self.name = transformers, name
        vocabulary: dict[str, int] = transformers.get_vocab()
        self.special = settle_roles(transformers, vocabulary, name, masked_lm)
        self.vocab_size = max(vocabulary.values()) + 1
        self.mask_token = self.token(self.special.mask)
        self.backend: Any = transformers.backend_tokenizer if transformers.is_fast else None
        self._lift_limits()
        if self.backend and not self.backend.encode("").ids:
            frame = [(self.token(index), index) for index in (self.special.sep, self.special.cls)]
            self.backend.post_processor = tokenizers.processors.BertProcessing(*frame)

        self.is_special = np.zeros(self.vocab_size, dtype=bool)
        self.is_special[[index for index, token in transformers.added_tokens_decoder.items() if token.special]] = True
        self.is_special[[index for index in self.special if index is not None]] = True
        # These give a batch its form, so a text that spells one must not become it.
        self._reserved = self.is_special & transformers.split_special_tokens
        self._reserved[list(self.special[:4])] = True
        if self.special.unk is not None:
            self._reserved[self.special.unk] = False
        self._lock = threading.Lock()
        self._fast: FastEncoder | None = None
        self._characters_to_wait = max(FAST_AFTER_CHARACTERS, 4 * self.vocab_size)

    @property
    def truncation_side(self) -> str:
        return self.transformers.truncation_side

    @property
    def padding_side(self) -> str:
        return self.transformers.padding_side

    @property
    def model_max_length(self) -> int:
        """A huge number stands for no limit, as in transformers."""
        return self.transformers.model_max_length

    @property
    def model_input_names(self) -> list[str]:
        return self.transformers.model_input_names

    def get_vocab(self) -> dict[str, int]:
        return self.transformers.get_vocab()

    def template(self, texts: int = 1) -> list[tuple[int | None, int]]:
        """Returns the id and type of each special token around one text or two, with None for a text's id."""
        probe = self.transformers(*["a"] * texts, return_special_tokens_mask=True)
        types = probe.get("token_type_ids") or [0] * len(probe["input_ids"])
        slots = zip(probe["input_ids"], types, probe["special_tokens_mask"], strict=True)
        template: list[tuple[int | None, int]] = []
        seen, per_text = 0, probe["special_tokens_mask"].count(0) // texts
        for token, token_type, special in slots:
            if special or seen % per_text == 0:
                template.append((token if special else None, token_type))
            seen += not special
        return template

    def token(self, index: int) -> str:
        return self.transformers.convert_ids_to_tokens(index) or ""

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, wherever they were loaded from."""
        added = sorted(self.transformers.added_tokens_decoder.items())
        essence: list[Any] = [self.special, self.transformers.split_special_tokens]
        essence += [(index, token.content, token.lstrip, token.rstrip, token.single_word) for index, token in added]
        if self._rules:
            essence.append(self._rules)
        else:  # Its rules are code, which shows only in what it does.
            tokens = sorted(self.transformers.get_vocab().items())
            words = "".join(token for token, _ in tokens[:: len(tokens) // _PROBE_TOKENS + 1])
            essence += [tokens, [self.ids(text) for text in (_PROBE, *re.findall(".{1,40}", words + words.upper()))]]
        return hashlib.sha256(json.dumps(essence, sort_keys=True).encode()).hexdigest()

    def ids(self, text: str) -> list[int]:
        """Those of transformers, with no frame, on this thread alone."""
        self._lift_limits()
        if self.backend:
            return self.backend.encode(text, add_special_tokens=False).ids
        return self.transformers.encode(text, add_special_tokens=False, verbose=False)

    def encode(self, texts: Sequence[str], limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts end to end, and where each text ends. A typed cls, sep, pad or mask stays text.

        With `limit`, the far end of a very long text is not read: more than `limit` of its tokens are returned, and
        the `limit` of them that truncation keeps are those of the whole text.
        """
        if limit is None:
            ids, counts = self._encode(texts)
        else:
            ids, counts = encode_kept_part(self._encode, texts, limit, self.truncation_side)
        return ids, counts.cumsum()

    def _encode(self, texts: Sequence[str]) -> PackedIds:
        by_library = partial(encode_in_windows, self._encode_by_library)
        fast = self._fast_encoder(texts)
        packed = fast.encode(texts, by_library) if fast else by_library(texts)
        reserved = self._reserved.take(packed.ids)
        if not reserved.any():
            return packed
        typed = np.unique(packed.counts.cumsum().searchsorted(np.flatnonzero(reserved), side="right"))
        as_text = encode_in_windows(
            lambda texts: pack_ids(self._as_text(texts)), [texts[row] for row in typed.tolist()]
        )
        return replace_rows(packed, typed, as_text)

    def _encode_by_library(self, texts: Sequence[str]) -> PackedIds:
        self._lift_limits()
        if self.backend:
            return pack_ids(one.ids for one in self.backend.encode_batch_fast(texts, add_special_tokens=False))
        with self._lock:  # One that is written in Python may have parts that only one thread can use.
            return pack_ids(map(self.ids, texts))

    def _fast_encoder(self, texts: Sequence[str]) -> FastEncoder | None:
        """Sets it up once the library would have taken as long over the texts so far as setting it up takes."""
        if self._characters_to_wait > 0 and self.backend:
            with self._lock:
                if self._characters_to_wait > 0:
                    left = self._characters_to_wait - sum(map(len, texts))
                    self._fast = FastEncoder.of(self.backend) if left <= 0 and self._rules else None
                    self._characters_to_wait = left
        return self._fast

    def encode_prompt(self, text: str) -> list[int]:
        """One sequence for a model, in which [MASK] and <mask> stand for the mask token."""
        masks = "|".join(map(re.escape, [self.mask_token, *USUAL_NAMES["mask"]]))
        ids, ends = self.encode(re.split(rf"\s*(?:{masks})", text))
        return [self.special.cls, *np.insert(ids, ends[:-1], self.special.mask).tolist(), self.special.sep]

    def decode(self, ids: Sequence[int]) -> str:
        return self.transformers.decode(list(ids), clean_up_tokenization_spaces=False).strip()

    def save(self, folder: Path, max_length: int | None = None) -> None:
        """Writes the files from which `AutoTokenizer` and `load_tokenizer` get these very ids.

        A model's config.json has a say in how they are read, so it should be there first.
        """
        self._lift_limits()
        if max_length is not None:
            self.transformers.model_max_length = max_length
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self.transformers.save_pretrained(folder)
        except Exception as error:  # The Rust part reports a full disk as a bare Exception.
            raise error if isinstance(error, OSError) else OSError(str(error)) from None
        if type(self.transformers).__name__ == "TokenizersBackend" or not self._is_in(folder):
            self._pin(folder)

    def _is_in(self, folder: Path) -> bool:
        try:
            return Tokenizer(auto_tokenizer(folder), self.name, masked_lm=False).fingerprint == self.fingerprint
        except ValueError:
            return False

    def _pin(self, folder: Path) -> None:
        """transformers rebuilds a tokenizer by the rules of its class, or of its model's. This forbids other rules."""
        path, name = folder / "tokenizer_config.json", type(self.transformers).__name__
        settings = json.loads(path.read_bytes())
        if self._rules:
            typed = ["token_type_ids"] * any(self.backend.encode("a", "b").type_ids)
            settings.setdefault("model_input_names", ["input_ids", *typed, "attention_mask"])
            settings["tokenizer_class"] = _PLAIN_CLASS
        else:  # Beside a ModernBERT, only an auto_map makes it heed the class. It needs no trust for one of its own.
            settings["auto_map"] = {"AutoTokenizer": [f"tokenization.{name}", None]}
            # A subclass: trust marks a class as custom code, and transformers can then no longer save one of its own.
            code = f"import transformers\n\n\nclass {name}(transformers.{name}):\n    pass\n"
            (folder / "tokenization.py").write_text(code)
        path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    @cached_property
    def _rules(self) -> str | None:
        """A digest of the backend's steps, unless one of them is Python's."""
        try:
            steps = (self.backend.normalizer, self.backend.pre_tokenizer, self.backend.model)
            return hashlib.sha256(b"".join(step.__getstate__() for step in steps if step is not None)).hexdigest()
        except Exception:
            return None

    def _lift_limits(self) -> None:
        """A file may have them, and transformers leaves those of its last call in the backend."""
        if self.backend and (self.backend.truncation or self.backend.padding):
            self.backend.no_truncation()
            self.backend.no_padding()

    @cached_property
    def _literal(self) -> Any:
        """A copy of the backend that does not look for the reserved tokens."""
        if not self._rules:
            return None
        rules = json.loads(self.backend.to_str())
        for token in rules["added_tokens"]:
            token["special"] = bool(self._reserved[token["id"]])
        copy = tokenizers.Tokenizer.from_str(json.dumps(rules))
        copy.encode_special_tokens = True
        return copy

    def _as_text(self, texts: Sequence[str]) -> Iterable[list[int]]:
        if self._literal:
            return (
                self._spell_out(one.ids) for one in self._literal.encode_batch_fast(texts, add_special_tokens=False)
            )
        names = [self.token(index) for index in np.flatnonzero(self._reserved).tolist()]
        inside = re.compile("|".join(f"(?<={re.escape(name[0])})(?={re.escape(name[1:])})" for name in names))
        return (self._spell_out([index for part in inside.split(text) for index in self.ids(part)]) for text in texts)

    def _spell_out(self, ids: list[int]) -> list[int]:
        """A SentencePiece model has "<s>" in its own vocabulary, and finds it in text whatever it is told."""
        spelled = []
        for index in ids:
            if self._reserved[index]:
                letters = self.transformers.convert_tokens_to_ids(list(self.token(index)))
                spelled += [letter for letter in letters if letter is not None and not self._reserved[letter]]
            else:
                spelled.append(index)
        return spelled


def load_tokenizer(source: str | Path, masked_lm: bool = True) -> Tokenizer:
    """From a Hugging Face name or folder, a run's folder, a vocab.txt or a tokenizer.json."""
    return Tokenizer(read_tokenizer(find_tokenizer(source), str(source)), str(source), masked_lm)
