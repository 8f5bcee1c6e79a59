"""Helpers for a `tokenizers.Tokenizer`, the Rust part of most of transformers' tokenizers."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers

# Stored fingerprints depend on this text.
SAMPLE_TEXT = "The Cat's café, ＡＢ 12.5 мой ป่า 東京都に住む 한국어"  # noqa: RUF001
_PROBED_TOKENS = 200


def backend_of(tokenizer: Any) -> Any:
    """Returns None for a tokenizer of transformers that is written in Python."""
    return tokenizer.backend_tokenizer if tokenizer.is_fast else None


def each_ids(backend: Any, texts: Sequence[str]) -> Iterator[list[int]]:
    return (one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=False))


def lift_limits(backend: Any) -> Any:
    """Turns off truncation and padding, which a file may have, and which transformers leaves behind after a call."""
    if backend.truncation or backend.padding:
        backend.no_truncation()
        backend.no_padding()
    return backend


def steps_digest(backend: Any) -> str | None:
    """Returns a digest of the steps from a text to its ids, or None if there is no backend or a step is Python's."""
    try:
        steps = (backend.normalizer, backend.pre_tokenizer, backend.model)
        return hashlib.sha256(b"".join(step.__getstate__() for step in steps if step is not None)).hexdigest()
    except Exception:  # The library raises nothing narrower.
        return None


def probe_texts(backend: Any) -> list[str]:
    """Returns texts on which a copy is compared with `backend`: some scripts, and the added tokens in both cases."""
    added = [token.content for token in backend.get_added_tokens_decoder().values()][:_PROBED_TOKENS]
    return [SAMPLE_TEXT, *(f"a {token}b{token.swapcase()} c" for token in added)]


def backend_from_rules(rules: dict[str, Any]) -> Any:
    """Builds the backend that a tokenizer.json describes.

    The library's own parser is off by a bit in a quarter of XLM-R's scores, which decide between equal paths.
    """
    model = rules["model"]
    if model["type"] != "Unigram":
        return tokenizers.Tokenizer.from_str(json.dumps(rules))
    empty = {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}, "added_tokens": []}
    backend = tokenizers.Tokenizer.from_str(json.dumps(rules | empty))
    backend.model = tokenizers.models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
    added = [{key: value for key, value in token.items() if key != "id"} for token in rules["added_tokens"]]
    backend.add_tokens([tokenizers.AddedToken(**token) for token in added])
    return backend


def backend_from_text(text: str) -> Any:
    """Undoes `to_str`."""
    is_unigram = '"model":{"type":"Unigram"' in text
    return backend_from_rules(json.loads(text)) if is_unigram else tokenizers.Tokenizer.from_str(text)
