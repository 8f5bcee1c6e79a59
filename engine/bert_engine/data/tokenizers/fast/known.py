"""The list of the settings for which the fast encoder gives the library's ids. Any other key or value rules it out."""

from typing import Any

# The vocabularies that we train split words by these, which csrc/tokenizer/pre_tokenizers.h follows.
# WordPiece takes quadratic time over a word, and scripts without spaces have words of any length.
LONG_RUN = r"[^\s\p{P}]{32}\p{M}{0,8}"
BYTE_LEVEL_WORD = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s{1,32}"

_ANY = object()
_BOOL = (False, True)

# Each of these maps a cluster of characters in the same way wherever it stands.
_NORMALIZERS: list[Any] = [
    None,
    {"type": ("NFC", "NFKC", "Lowercase")},
    {"type": "Precompiled", "precompiled_charsmap": _ANY},
    {"type": "BertNormalizer", "strip_accents": (None, *_BOOL)}
    | dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), _BOOL),
]
_MODELS: dict[str, dict[str, Any]] = {
    "WordPiece": dict.fromkeys(("vocab", "unk_token", "continuing_subword_prefix", "max_input_chars_per_word"), _ANY),
    "BPE": {"dropout": None, "ignore_merges": False}
    | dict.fromkeys(("continuing_subword_prefix", "end_of_word_suffix"), (None, ""))
    # A text with a byte that the vocabulary lacks is declined, so the rules for unknown ones do not matter.
    | dict.fromkeys(("vocab", "merges", "unk_token", "fuse_unk", "byte_fallback"), _ANY),
    "Unigram": {"vocab": _ANY, "unk_id": _ANY, "byte_fallback": False},
}


def _sequence(*steps: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", "pretokenizers": list(steps)}


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


_BERT = {"type": "BertPreTokenizer"}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_PRE_TOKENIZERS: dict[str, list[Any]] = {
    "WordPiece": [_BERT, _sequence(_split(LONG_RUN), _BERT)],
    "BPE": [
        _BYTES | {"add_prefix_space": _BOOL, "trim_offsets": _BOOL, "use_regex": True},
        _sequence(_split(BYTE_LEVEL_WORD), _BYTES),
    ],
    "Unigram": [_sequence({"type": "WhitespaceSplit"}, _METASPACE)],
}
_ADDED_TOKEN = dict.fromkeys(("id", "content", "single_word", "lstrip", "rstrip", "normalized", "special"), _ANY)


def is_known(rules: dict[str, Any]) -> bool:
    """`rules` is the content of a tokenizer.json."""
    model = rules["model"]
    return (
        any(_fits(rules["normalizer"], known) for known in _NORMALIZERS)
        and any(_fits(rules["pre_tokenizer"], known) for known in _PRE_TOKENIZERS.get(model["type"], ()))
        and _fits(model, {"type": _ANY} | _MODELS[model["type"]])
        and all(_fits(token, _ADDED_TOKEN) for token in rules["added_tokens"])
        # Without an unknown token, the library raises an error for a word that it cannot spell.
        and (model["type"] != "WordPiece" or model["unk_token"] in model["vocab"])
        and (model["type"] != "Unigram" or model["unk_id"] is not None)
    )


def _fits(value: Any, known: Any) -> bool:
    if isinstance(known, dict):
        return (
            isinstance(value, dict) and value.keys() == known.keys() and all(_fits(value[k], known[k]) for k in known)
        )
    return known is _ANY or (value in known if isinstance(known, tuple) else value == known)
