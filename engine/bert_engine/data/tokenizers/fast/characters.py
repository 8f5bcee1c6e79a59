"""Asks the `tokenizers` library what it makes of a character, so that the fast encoder needs no Unicode tables."""

import functools
import unicodedata
from typing import Any

import regex
from tokenizers.models import BPE

# The values of Category and Joins in csrc/tokenizer/normalizer.h.
_SPACE, _LETTER, _DIGIT, _OTHER = range(4)
_JOINS_PREVIOUS, _JOINS_NEXT = 1, 2

# Unicode's normal forms compose and reorder within a grapheme, and SentencePiece's table looks graphemes up. Joining
# too much costs only time, so these take in all that is unassigned too: the library may know a later Unicode.
_CONTINUES = regex.compile(r"[\p{M}\p{Cn}\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}\p{GCB=V}\p{GCB=T}]")
_OPENS = regex.compile(r"[\r\p{Cn}\p{GCB=Prepend}\p{GCB=ZWJ}]")
_CONSONANT = regex.compile(r"\p{Indic_Syllabic_Category=Consonant}")


class Characters:
    def __init__(self, backend: Any) -> None:
        self._normalizer, self._pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self._is_byte_level = isinstance(backend.model, BPE)
        self._categories = functools.cache(self._find_categories)

    def normalize(self, text: str) -> str:
        return self._normalizer.normalize_str(text) if self._normalizer else text

    def describe(self, cluster: str) -> tuple[bytes, bytes, int]:
        """Returns the normalized cluster, the category of each of its bytes, and which neighbours it joins."""
        result = self.normalize(cluster)
        continues = (
            _CONTINUES.match(cluster)
            or _CONTINUES.match(unicodedata.normalize("NFKD", cluster))
            or not result  # The marks on either side of a deleted character become neighbours.
            or (result != cluster and _CONSONANT.match(cluster))  # After a virama, it goes on with the grapheme.
        )
        joins = _JOINS_PREVIOUS * bool(continues) | _JOINS_NEXT * bool(_OPENS.match(cluster))
        return result.encode(), b"".join(map(self._categories, result)), joins

    def _find_categories(self, character: str) -> bytes:
        split = self._pre_tokenizer.pre_tokenize_str
        if self._is_byte_level:
            runs = (("a", _LETTER), ("1", _DIGIT), ("!", _OTHER))
            category = next((category for first, category in runs if len(split(first + character)) == 1), _SPACE)
        elif len(split(f"a{character}a")) == 1:
            category = _LETTER
        else:
            category = _OTHER if split(character) else _SPACE
        return bytes([category]) * len(character.encode())
