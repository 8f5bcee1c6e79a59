"""A tokenizer with its special tokens known by their roles, whatever they are called."""

import hashlib
import json
import re
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from engine.data.tokenizers.reading import read_tokenizer
from engine.errors import UserError

_USUAL_NAMES = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<s>", "<cls>"),
    "sep": ("[SEP]", "</s>", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}


class SpecialIds(NamedTuple):
    pad: int
    cls: int
    sep: int
    mask: int
    unk: int | None  # Byte-level tokenizers need none.


class Tokenizer:
    """`settings` is the content of a tokenizer_config.json, and `name` is for messages."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any], name: str) -> None:
        self.backend = backend
        self._settings = dict(settings)
        self._names = {role: token for role in _USUAL_NAMES if (token := self._find_special(role, name))}
        vocabulary: dict[str, int] = backend.get_vocab()
        ids = {role: vocabulary[token] for role, token in self._names.items()}
        if len({ids["cls"], ids["sep"], ids["mask"]}) < 3:
            raise UserError(f"the tokenizer {name} needs three different tokens as cls_token, sep_token and mask_token")
        self.special = SpecialIds(ids["pad"], ids["cls"], ids["sep"], ids["mask"], ids.get("unk"))
        self.mask_token = self._names["mask"]
        self.vocab_size = max(vocabulary.values()) + 1

        backend.no_truncation()
        backend.no_padding()
        marked = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        backend.add_special_tokens([token for token in self._names.values() if token not in marked])
        backend.encode_special_tokens = True  # "[SEP]" in a text is five characters.
        if backend.post_processor is None:
            backend.post_processor = tokenizers.processors.BertProcessing(
                (self._names["sep"], ids["sep"]), (self._names["cls"], ids["cls"])
            )
        self.is_special = np.zeros(self.vocab_size, dtype=bool)
        self.is_special[[index for index, token in backend.get_added_tokens_decoder().items() if token.special]] = True
        self._never_text = self.is_special & (np.arange(self.vocab_size) != ids.get("unk", -1))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, wherever they were loaded from."""
        parts = json.loads(self.backend.to_str())
        added = [(token["id"], token["content"]) for token in parts["added_tokens"]]
        essence = [parts["normalizer"], parts["pre_tokenizer"], parts["model"], added, self.special]
        return hashlib.sha256(json.dumps(essence, sort_keys=True).encode()).hexdigest()

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts end to end, with no special token but unknown ones, and where each text ends."""
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        collected, ends = array("I"), []
        for encoding in encodings:
            collected.fromlist(encoding.ids)
            ends.append(len(collected))
        ids = np.asarray(collected)
        if not self._never_text[ids].any():
            return ids, np.array(ends, dtype=np.int64)
        spelled = [self._spell_out(encoding.ids) for encoding in encodings]
        return np.array([i for text in spelled for i in text], dtype=ids.dtype), np.cumsum([*map(len, spelled)])

    def encode_prompt(self, text: str) -> list[int]:
        """One sequence for a model, in which [MASK] and <mask> stand for the mask token."""
        masks = "|".join(map(re.escape, [self.mask_token, *_USUAL_NAMES["mask"]]))
        ids, ends = self.encode(re.split(rf"\s*(?:{masks})", text))
        return [self.special.cls, *np.insert(ids, ends[:-1], self.special.mask).tolist(), self.special.sep]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False).strip()

    def save(self, folder: Path, max_length: int | None = None) -> None:
        """Writes the files that `AutoTokenizer` and `load_tokenizer` read."""
        settings = self._settings | {f"{role}_token": token for role, token in self._names.items()}
        if not settings.get("tokenizer_class"):
            # Without a class, transformers would take the model's, and rebuild the tokenizer by that one's rules.
            typed = any(self.backend.encode("a", "b").type_ids)
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            settings["model_input_names"] = ["input_ids", *["token_type_ids"] * typed, "attention_mask"]
        if max_length is not None:
            settings["model_max_length"] = max_length
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    def _find_special(self, role: str, name: str) -> str | None:
        given = self._settings.get(f"{role}_token")
        given = given.get("content") if isinstance(given, dict) else given
        for token in filter(None, [given, *_USUAL_NAMES[role]]):
            if self.backend.token_to_id(token) is not None:
                return token
        if role == "unk":
            return None
        raise UserError(
            f"the tokenizer {name} has no {role} token (such as {' or '.join(_USUAL_NAMES[role])}), which masked-LM "
            f"training needs; use another, or name one as {role}_token in its tokenizer_config.json"
        )

    def _spell_out(self, ids: list[int]) -> list[int]:
        """A SentencePiece model has "<s>" in its own vocabulary, and finds it in text whatever it is told."""
        spelled = []
        for index in ids:
            if self._never_text[index]:
                name = self.backend.id_to_token(index) or ""
                letters = (token.id for character in name for token in self.backend.model.tokenize(character))
                spelled += [letter for letter in letters if not self._never_text[letter]]
            else:
                spelled.append(index)
        return spelled


def load_tokenizer(source: str | Path) -> Tokenizer:
    """From a Hugging Face name or folder, a run's folder, a vocab.txt or a tokenizer.json."""
    return Tokenizer(*read_tokenizer(str(source)), name=str(source))
