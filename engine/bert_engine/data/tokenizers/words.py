"""Finds where words and sentences begin from token ids alone, so that a store needs to keep nothing else."""

import re

import numpy as np
import tokenizers

from bert_engine.data.tokenizers.tokenizer import Tokenizer

INSIDE_WORD, WORD, SENTENCE = 0, 1, 2

# Punctuation, white space and Chinese characters are words of their own, as they are for BERT. U+FFFD, which stands
# for a part of a character's bytes, and combining marks, which \w leaves out, count as letters.
_APART = re.compile(
    r"[\s!-/:-@\[-`{-~\xa1\xab\xbb\xbf\u2010-\u205e\u3000-\u303f\u3400-\u9fff\uff01-\uff0f\uff1a-\uff1f]"
)
_ENDS_SENTENCE = re.compile(r"[.!?\u3002\uff01\uff1f\u0964\u061f][\"')\u201d]*$|\n")


class Boundaries:
    """It knows WordPiece (##ing), byte-level BPE (Ġword), SentencePiece (▁word) and BPE with a suffix (word</w>)."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokens = list(map(tokenizer.token, range(tokenizer.vocab_size)))
        prefix, suffix = _markers(tokenizer, tokens)
        if prefix:
            texts = tokens
            continues = [token.startswith(prefix) for token in tokens]
            goes_on = [True] * len(tokens)
        else:
            texts = _surface_texts(tokens, suffix)
            continues = [not _APART.match(text) for text in texts]
            goes_on = [not _APART.match(text[-1:]) for text in texts]
        self._continues = np.array(continues) & ~tokenizer.is_special
        self._goes_on = np.array(goes_on) & ~tokenizer.is_special
        # SentencePiece often leaves a word's marker as a token of its own.
        self._bare_marker = np.array([text == " " for text in texts])
        self._ends_sentence = np.array([bool(_ENDS_SENTENCE.search(text)) for text in texts])
        self._ends_sentence[tokenizer.special.cls] = True

    def starts_word(self, before: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return ~(self._continues[ids] & self._goes_on[before] | self._bare_marker[before] & ~self._bare_marker[ids])

    def kind(self, before: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Returns what begins at each of `ids`: INSIDE_WORD, WORD or SENTENCE."""
        return self.starts_word(before, ids) * np.where(self._ends_sentence[before], SENTENCE, WORD)


def _markers(tokenizer: Tokenizer, tokens: list[str]) -> tuple[str | None, str | None]:
    """Returns the prefix of a token that continues a word, and the suffix of one that ends it."""
    if tokenizer.backend:
        model = tokenizer.backend.model
        return getattr(model, "continuing_subword_prefix", None), getattr(model, "end_of_word_suffix", None)
    if any(token.endswith("</w>") for token in tokens):
        return None, "</w>"
    # With no marker at all, as for proteins, each token is a word.
    return None if "Ġ" in tokens or "▁" in tokens else "##", None


def _surface_texts(tokens: list[str], suffix: str | None) -> list[str]:
    """Returns each token as it stands in running text, with the space that its marker means."""
    if suffix:
        return [token.replace(suffix, " ") for token in tokens]
    if "Ġ" in tokens and "▁" not in tokens:
        decoder = tokenizers.decoders.ByteLevel()
        return [decoder.decode([token]) for token in tokens]
    return ["\ufffd" if re.fullmatch(r"<0x..>", token) else token.replace("▁", " ") for token in tokens]
