"""Estimates what share of a text's characters a tokenizer loses: to unknown tokens, or by deleting them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bert_engine.data.tokenizers.tokenizer import Tokenizer

SAMPLE_CHARS = 1 << 20
_WINDOW = 1 << 12
_FEWEST_WINDOWS = 8
_EXAMPLE_CHARS = 40
_SHOWN = 8


class LostCharacters(NamedTuple):
    share: float  # of the characters that are not blanks
    example: str


class Sample:
    """It keeps evenly spaced windows of a stream of any length, and all of a short one."""

    def __init__(self, chars: int = SAMPLE_CHARS) -> None:
        self._most = max(chars // _WINDOW, _FEWEST_WINDOWS)
        self._windows: dict[int, list[str]] = {}
        self._position, self._stride = 0, 1

    def add(self, text: str) -> None:
        for start in range(0, len(text), _WINDOW):
            window = (self._position + start) // _WINDOW
            if window % self._stride == 0:
                self._windows.setdefault(window, []).append(text[start : start + _WINDOW])
        self._position += len(text)
        while len(self._windows) > self._most:
            self._stride *= 2
            self._windows = {place: texts for place, texts in self._windows.items() if place % self._stride == 0}

    def texts(self) -> list[str]:
        return [text for texts in self._windows.values() for text in texts]


def measure_lost_characters(tokenizer: Tokenizer, texts: list[str]) -> LostCharacters:
    characters = Counter("".join("".join(texts).split()))
    deleted = {character for character in characters if _deletes(tokenizer, character)}
    lost, example = sum(characters[character] for character in deleted), ""
    unknown = 0
    for stretch in _unknown_stretches(tokenizer, texts):
        unknown += sum(not character.isspace() and character not in deleted for character in stretch)
        example = max(example, stretch[:_EXAMPLE_CHARS], key=len)
    if lost > unknown:
        commonest = sorted(deleted, key=lambda character: (-characters[character], character))[:_SHOWN]
        words = (word for text in texts for word in text.split() if commonest[0] in word)
        example = next(words)[:_EXAMPLE_CHARS]
    return LostCharacters((lost + unknown) / max(characters.total(), 1), example)


def _deletes(tokenizer: Tokenizer, character: str) -> bool:
    return tokenizer.ids(f"a{character}") == tokenizer.ids("a") != [tokenizer.special.unk] or not tokenizer.ids(
        character
    )


def _unknown_stretches(tokenizer: Tokenizer, texts: list[str]) -> Iterator[str]:
    unknown = tokenizer.special.unk
    if unknown is None:
        return
    if tokenizer.backend is None:
        yield from _unknown_in_words(tokenizer, (word for text in texts for word in text.split()))
        return
    typed = tokenizer.token(unknown)
    for first in range(0, len(texts), _SHOWN * _SHOWN):  # A few at a time, since an encoding is large.
        block = texts[first : first + _SHOWN * _SHOWN]
        for text, encoding in zip(block, tokenizer.backend.encode_batch(block, add_special_tokens=False), strict=True):
            if unknown in (ids := encoding.ids):
                spans = (span for index, span in zip(ids, encoding.offsets, strict=True) if index == unknown)
                yield from (text[start:end] for start, end in spans if text[start:end].strip() != typed)


def _unknown_in_words(tokenizer: Tokenizer, words: Iterable[str]) -> Iterator[str]:
    """Without offsets, what is unknown is what remains of a word when its known tokens are taken out."""
    for word, count in Counter(words).items():
        if tokenizer.special.unk in (ids := tokenizer.ids(word)):
            known = [tokenizer.token(index).removeprefix("##") for index in ids if index != tokenizer.special.unk]
            rest = word
            for token in known:
                rest = rest.replace(token.strip("▁"), "", 1)
            yield from [rest[: len(word) - sum(len(token.strip("▁")) for token in known)]] * count
