"""Splits running text into words like those that a tagger was trained on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import regex

from bert_engine.tasks.tag.config import Splitting, TagConfig

Span = tuple[int, int]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
_LETTER = rf"[^\s\p{{P}}\p{{S}}\p{{Cc}}\p{{Cf}}{_UNSPACED}]"  # or a digit
_MARK = r"[\p{P}\p{S}]"
_APOSTROPHES = "'\u2019"
_POSSESSIVE = "'s"
_JOINERS = ("-", ".", "&", "/", "_", "@", "+", *_APOSTROPHES)
_ABBREVIATIONS = tuple(f"{word}." for word in "Mr Mrs Ms Dr Prof St Mt Jr Sr Inc Corp Ltd Co Bros".split())  # noqa: SIM905
_MOST_WHOLE, _LONGEST_WHOLE = 1000, 20  # words, and their characters
_SPLIT_HYPHENS = 10  # With so many lone hyphens for each one within a word, the data has split its words at them.
_MOST_INSIDE = 0.02  # the share of spans that may end inside a word before each token gets a tag

_CHARACTER = regex.compile(r"(?![\s\p{Cc}\p{Cf}])\X")
_PIECE = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_HAS_UNSPACED = regex.compile(rf"[{_UNSPACED}]")
_NO_PART = regex.compile(r'[\s,"\p{Ps}\p{Pe}]')  # of a word, though careless splitting leaves them on some
_BREAK = regex.compile(rf"(?<=\p{{P}})\w|(?<=\w)\p{{P}}|(?<=[{_UNSPACED}])\P{{M}}|(?!\p{{M}})[{_UNSPACED}]")
_INNER = regex.compile(rf"(?<={_LETTER}){_MARK}(?=\p{{L}})")


@dataclass(frozen=True)
class WordRules:
    """`joiners` are the marks that stay within a word, and `whole_words` keep the marks at their ends."""

    splitting: Splitting = "text"
    joiners: tuple[str, ...] = _JOINERS
    whole_words: tuple[str, ...] = _ABBREVIATIONS

    @property
    def by_itself(self) -> bool:
        """Whether each word is tokenized by itself, after a space, and not as it stands in its text."""
        return self.splitting in ("words", "characters")

    def unless_given(self, config: TagConfig) -> "WordRules":
        return replace(self, **config.model_dump(include={"splitting", "joiners", "whole_words"}, exclude_none=True))

    def split(self, text: str) -> list[Span]:
        pattern = _CHARACTER if self.splitting in ("tokens", "characters") else self._pattern
        return [match.span() for match in pattern.finditer(text)]

    def pieces(self, word: str) -> list[Span]:
        """Splits a given word as running text would be, in the scripts where no space tells where a word ends."""
        pattern = _CHARACTER if self.splitting == "characters" else _PIECE if _HAS_UNSPACED.search(word) else None
        return ([match.span() for match in pattern.finditer(word)] if pattern else None) or [(0, len(word))]

    @cached_property
    def _pattern(self) -> "regex.Pattern[str]":
        marks = regex.escape("".join(mark for mark in self.joiners if len(mark) == 1))
        possessive = rf"[{_APOSTROPHES}][sS](?!{_LETTER})"
        inner = rf"[{marks}\u00ad\u200c\u200d]" + (r"|(?<=\d)[,:](?=\d)" if "." in self.joiners else "")
        word = rf"{_LETTER}+(?:{'' if _POSSESSIVE in self.joiners else f'(?!{possessive})'}(?:{inner}){_LETTER}+)*+"
        ends = "|".join(
            regex.escape(one) + ("" if one[-1] in _APOSTROPHES else f"(?!{_LETTER})")
            for one in sorted(self.whole_words, key=len, reverse=True)
        )
        ways = {
            rf"(?<!{_LETTER})(?:{ends})": ends,
            rf"https?://[^\s{_UNSPACED}]*[\w/](?<![{_UNSPACED}])": "/" in self.joiners,
            rf"(?:\p{{L}}\.){{2,8}}(?!{_LETTER})|\p{{Lu}}\.(?= \p{{Lu}})": "." in self.joiners,  # initials
            rf"(?<!{_LETTER})[@#](?:_*+{word})++_*": "@" in self.joiners,
            rf"{word}(?:(?<=\p{{L}})[+#]{{1,2}}(?!{_LETTER}))?" if "+" in self.joiners else word: True,
            rf"{possessive}|(?<!\S){_MARK}++(?!\S)|\.\.+|--+|{_CHARACTER.pattern}": True,
        }
        return regex.compile("|".join(way for way, applies in ways.items() if applies))


def tokenizer_words(text: str, encoding: Any) -> list[Span]:
    """Returns the words as the tokenizer finds them, and as transformers' pipeline therefore has them.

    SentencePiece ends a word at a space alone, which would make the comma of "Paris," part of the place, and a Chinese
    sentence one word. So a word also ends between two tokens at a mark, and in a script without spaces.
    """
    words: list[Span] = []
    last = None
    for word, (first, end) in zip(encoding.word_ids, encoding.offsets, strict=True):
        start = end - len(text[first:end].lstrip())
        if start == end:
            continue
        if words and (start < words[-1][1] or (word == last and not _BREAK.match(text, start))):
            words[-1] = words[-1][0], max(end, words[-1][1])
        else:
            words.append((start, end))
        last = word
    return words


def rules_for_words(words: Counter[str]) -> WordRules:
    """Returns the rules that split a text as its owner has split these words."""
    inner: Counter[str] = Counter()
    for word, count in words.items():
        inner.update(dict.fromkeys(_INNER.findall(word), count))
    usual = [
        mark
        for mark in _JOINERS
        if mark not in "-/" or words[mark] <= _SPLIT_HYPHENS * inner[mark] or words[mark] < _SPLIT_HYPHENS
    ]
    joiners = [*usual, *sorted(mark for mark in inner if mark not in _JOINERS and inner[mark] > words[mark])]
    endings = tuple(f"{mark}s" for mark in _APOSTROPHES)
    if sum(count for word, count in words.items() if word[1:].endswith(endings)) > sum(words[one] for one in endings):
        joiners.append(_POSSESSIVE)
    has_words = any(len(word) > 1 and len(_CHARACTER.findall(word)) > 1 for word in words)
    if not has_words:
        return WordRules("characters", (), ())
    bare = WordRules("words", tuple(joiners), ())
    own = [word for word, count in words.most_common() if count > 1 and _keeps_a_mark(word, words, bare)]
    usual_whole = [word for word in _ABBREVIATIONS if words[word] >= words[word[:-1]]]
    return replace(bare, whole_words=tuple(sorted({*usual_whole, *own[:_MOST_WHOLE]})))


def rules_for_spans(rules: WordRules, texts: Sequence[tuple[str, Sequence[Span]]]) -> WordRules:
    """Returns `rules` without the joiners at which spans begin or end. If that is not enough, each token is a word."""

    def cuts(tried: WordRules) -> Counter[str]:
        """Counts the characters just outside those ends of spans that lie within words."""
        found: Counter[str] = Counter()
        for text, spans in texts:
            words = tried.split(text) if spans else []
            starts, ends = {start for start, _ in words}, {end for _, end in words}
            found.update(text[start - 1] for start, _ in spans if start not in starts)
            found.update(text[end : end + 1] for _, end in spans if end not in ends)
        return found

    if not (outside := cuts(rules)):
        return rules
    dropped = {*outside, *"@+" * ("#" in outside), *"." * ("," in outside or ":" in outside)}
    narrower = replace(rules, joiners=tuple(mark for mark in rules.joiners if mark[0] not in dropped))
    if cuts(narrower).total() <= _MOST_INSIDE * sum(len(spans) for _, spans in texts):
        return narrower
    return WordRules("characters" if rules.by_itself else "tokens", (), ())


def _keeps_a_mark(word: str, words: Mapping[str, int], rules: WordRules) -> bool:
    """Returns whether it is like Yahoo! or l', which the data has more often with their mark than without."""
    if len(word) > _LONGEST_WHOLE or (word[:1].isalnum() and word[-1:].isalnum()) or _NO_PART.search(word):
        return False
    cores = [core for start, end in rules.split(word) if (core := word[start:end])[0].isalpha()]
    return len(cores) == 1 and cores[0] != word and words[word] > words[cores[0]]
