"""Remembers what transformers made of a tokenizer's files, since importing it takes longer than a short job.

An entry is a few named files, under a key of all that decided them. Each content is kept once, by its digest. An entry
that is damaged, or cannot be read or written, is a miss.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from bert_engine.data.tokenizers.backend import backend_from_text, backend_of, probe_texts, steps_digest
from bert_engine.data.tokenizers.settings import TokenizerSettings
from bert_engine.support.atomic import WriteError, replacing
from bert_engine.support.machine import cache_folder

# A tokenizer with a vocabulary under another name is not cached.
_KEYED_FILES = (
    *("config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template*", "tekken*"),
    *("vocab*", "merges.txt", "*.model"),
)
# These keys of a config.json describe the model's head, so models that differ only in them share an entry.
_HEAD_KEYS = ("architectures", "id2label", "label2id", "problem_type", "bert_engine")
# By these keys transformers chooses a tokenizer's class, which decides whether a saved one must be pinned to its own.
_CLASS_KEYS = ("model_type", "model_name", "tokenizer_class", "auto_map")
_LARGEST_FILE = 1 << 27


def reading_key(path: Path, masked_lm: bool) -> str | None:
    """Returns a key of a tokenizer's file or folder and of the code that reads it, or None if it can have none."""
    return _files_key(path, lambda key: key not in _HEAD_KEYS, masked_lm)


def saving_key(tokenizer_key: str, folder: Path) -> str | None:
    """Returns a key of what is written when that tokenizer is saved into `folder`."""
    return _files_key(folder, lambda key: key in _CLASS_KEYS, tokenizer_key)


def _files_key(path: Path, counts_in_config: Callable[[str], bool], more: object) -> str | None:
    def content(file: Path) -> bytes:
        if file.name != "config.json":
            return file.read_bytes()
        config = dict(json.loads(file.read_bytes().decode()))
        return repr([(key, value) for key, value in sorted(config.items()) if counts_in_config(key)]).encode()

    folder, named = (path, []) if path.is_dir() else (path.parent, [path])
    try:
        files = [*named, *sorted(file for file in folder.iterdir() if _is_keyed(file.name) and file.is_file())]
        files += sorted(folder.glob("additional_chat_templates/*"))
        if any(not file.is_file() or file.stat().st_size > _LARGEST_FILE for file in files):
            return None
        return _digest(repr([_code_key(), [(file.name, _digest(content(file))) for file in files], more]).encode())
    except (OSError, TypeError, ValueError, importlib.metadata.PackageNotFoundError):
        return None


def lacks(key: str | None) -> bool:
    """Returns whether there is no entry for `key`, and one could be written."""
    with suppress(OSError):
        return key is not None and os.access(_made_folder(), os.W_OK) and not (_folder() / f"{key}.json").exists()
    return False


def _is_keyed(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _KEYED_FILES)


def keep_backend(key: str, settings: TokenizerSettings, tokenizer: Any) -> bool:
    """Returns False for a tokenizer that cannot be built again without transformers."""
    backend = backend_of(tokenizer)
    if not steps_digest(backend) or not all(map(_is_keyed, tokenizer.vocab_files_names.values())):
        return False
    text, probes = backend.to_str(), probe_texts(backend)
    copy = _restore(text, settings)
    if copy.to_str() != text or any(copy.encode(probe).ids != backend.encode(probe).ids for probe in probes):
        return False
    write_entry(key, {"settings": settings.to_json().encode(), "backend": text.encode()})
    return True


def find_backend(key: str) -> tuple[TokenizerSettings, Any] | None:
    if not (entry := read_entry(key)):
        return None
    settings = TokenizerSettings.from_json(entry["settings"])
    return settings, _restore(entry["backend"].decode(), settings)


def _restore(text: str, settings: TokenizerSettings) -> Any:
    backend = backend_from_text(text)
    backend.encode_special_tokens = settings.split_special_tokens
    return backend


def read_entry(key: str | None) -> dict[str, bytes] | None:
    if key is None:
        return None
    try:
        digests = json.loads((_folder() / f"{key}.json").read_bytes())
        files = {name: (_folder() / digest).read_bytes() for name, digest in digests.items()}
    except (OSError, ValueError):
        return None
    return files if all(_digest(files[name]) == digest for name, digest in digests.items()) else None


def write_entry(key: str, files: dict[str, bytes]) -> None:
    digests = {name: _digest(content) for name, content in files.items()}
    contents = {digests[name]: content for name, content in files.items()}
    with suppress(OSError, WriteError):
        for name, content in (contents | {f"{key}.json": json.dumps(digests).encode()}).items():
            with replacing(_made_folder() / name) as draft:
                draft.write_bytes(content)


def _folder() -> Path:
    return cache_folder() / "tokenizers" / "read"


def _made_folder() -> Path:
    _folder().mkdir(0o700, parents=True, exist_ok=True)  # A vocabulary may have words of a private corpus.
    return _folder()


@functools.cache
def _code_key() -> list[str]:
    own = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return [*map(importlib.metadata.version, ("transformers", "tokenizers")), _digest(own)]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
