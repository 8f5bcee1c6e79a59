"""The list of the settings for which the fast encoder gives the library's ids. Any other key or value rules it out."""

from typing import Any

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
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_PIPELINES: list[dict[str, Any]] = [
    {
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece"}
        | dict.fromkeys(("vocab", "unk_token", "continuing_subword_prefix", "max_input_chars_per_word"), _ANY),
    },
    {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": _BOOL, "trim_offsets": _BOOL, "use_regex": True},
        "model": {"type": "BPE", "dropout": None, "ignore_merges": False}
        | dict.fromkeys(("continuing_subword_prefix", "end_of_word_suffix"), (None, ""))
        # A text with a byte that the vocabulary lacks is declined, so the rules for unknown ones do not matter.
        | dict.fromkeys(("vocab", "merges", "unk_token", "fuse_unk", "byte_fallback"), _ANY),
    },
    {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _METASPACE]},
        "model": {"type": "Unigram", "vocab": _ANY, "unk_id": _ANY, "byte_fallback": False},
    },
]
_ADDED_TOKEN = dict.fromkeys(("id", "content", "single_word", "lstrip", "rstrip", "normalized", "special"), _ANY)


def is_known(rules: dict[str, Any]) -> bool:
    """`rules` is the content of a tokenizer.json."""
    model = rules["model"]
    return (
        any(_fits(rules["normalizer"], known) for known in _NORMALIZERS)
        and any(_fits({key: rules[key] for key in known}, known) for known in _PIPELINES)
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
