"""Seeded texts over all of Unicode, dense in what normalizers and pre-tokenizers treat apart."""

import functools
import random
import unicodedata
from collections import defaultdict

import regex

from tests.data.samples import SCRIPTS, WORDS

CODES = [*range(0xD800), *range(0xE000, 0x110000)]
_AWKWARD = [
    *(" ", " ", " ", "  ", "   ", " " * 30, "\n", "\r\n", "\r", "\t", " \n", "\x00", "\x1c", "\x7f", "\x85", "\xa0"),
    *(
        "'s",
        "'t",
        "'re",
        "'ve",
        "'m",
        "'ll",
        "'d",
        "'S",
        "'",
        "''",
        "##",
        "▁",
        "▁▁",
        "Ġ",
        "0",
        "00",
        "000",
        "..",
        "...",
    ),
    *("\u200d", "\u200c", "\ufe0f", "\ufffd", "\u0301", "\u0323", "\u0345", "\u0600", "\u0d4e", "\U0001f3fd", "©"),
    *("\u1100", "\u1161", "\u11a8", "가", "\u314f", "\uff76", "\uff9e", "\u0e33", "\U0001f1e9", "\U0001d165", "\u302e"),
    *(
        "क्\u0958\u0301",
        "\U0001d16d\x00\U0001d165",
        "Σ",
        "İ",
        "ß",
        "ª",
        "\xa8",
        "\u0338",
        "=",
        "e",
        "A",
        "x" * 50,
        "y" * 51,
    ),
]


@functools.cache
def _by_kind():
    """The characters of each general category, apart by combining class and by whether they decompose."""
    kinds = defaultdict(list)
    for character in map(chr, (code for code in CODES if code < 0x20000 or code >> 12 in (0x2F, 0xE0))):
        kind = unicodedata.category(character), min(unicodedata.combining(character), 1)
        kinds[(*kind, bool(unicodedata.decomposition(character)))].append(character)
    return list(kinds.values())


def odd_texts(count, seed, tokens=()):
    rng = random.Random(seed)

    def of_some_kind():
        return rng.choice(rng.choice(_by_kind()))

    def real():
        text = rng.choice([*SCRIPTS.values(), *WORDS[:5]])
        return text[rng.randrange(len(text)) :][: rng.randint(1, 12)]

    makers = [
        lambda: chr(rng.choice(CODES)),
        lambda: chr(rng.randrange(128)),
        lambda: rng.choice(_AWKWARD),
        lambda: rng.choice(_AWKWARD),
        lambda: unicodedata.normalize(rng.choice(["NFD", "NFKD"]), of_some_kind()),
        lambda: rng.choice(tokens or WORDS),
        of_some_kind,
        real,
    ]
    return ["".join(rng.choice(makers)() for _ in range(rng.randrange(12))) for _ in range(count)]


def each_character(stride):
    """Every `stride`th code point: among letters, digits and blanks, and on both sides of letters and marks."""
    text = "_e_\u0301a 1__'s ª_\u0323 _ 가_ क्_\u0301 \u1100_\u0301"
    return [text.replace("_", chr(code)) for code in CODES[::stride]]


@functools.cache
def _by_part_in_a_grapheme():
    breaks = ["CR", "LF", "Control", "Extend", "ZWJ", "RI", "Prepend", "SpacingMark", "L", "V", "T", "LV", "LVT"]
    parts = [*(f"GCB={name}" for name in breaks), "InSC=Consonant", "InSC=Virama", "Extended_Pictographic", "Latin"]
    everything, kinds = "".join(map(chr, CODES[:0x20000])), defaultdict(list)
    for part in parts:
        for c in regex.findall(rf"\p{{{part}}}", everything):
            kinds[part, len(c.encode()), unicodedata.is_normalized("NFKC", c), unicodedata.combining(c) > 0].append(c)
    return list(kinds.values())


def odd_graphemes(count, seed):
    """Short texts of the characters that graphemes are made of, whose size in bytes matters to SentencePiece."""
    rng, kinds = random.Random(seed), _by_part_in_a_grapheme()
    return ["".join(map(rng.choice, rng.choices(kinds, k=rng.randint(2, 6)))) for _ in range(count)]
