"""Tells whether text has changed, by its content and not by its path."""

import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bert_engine.data.files import File, Part
from bert_engine.data.files.tables import TABLE_SUFFIXES
from bert_engine.support.disk import blocks, read_json, stamp, write_json
from bert_engine.support.locks import locked

VERSION = 2  # Of the rules by which text becomes tokens.
# Two writes within one tick of the file system's clock leave the same time stamp.
_CLOCK_TICK_NS = 20_000_000


@dataclass(frozen=True)
class Fingerprints:
    """What a run's batches are made of. A checkpoint keeps them."""

    text: str
    tokenizer: str
    version: int = 1  # A run keeps to the rules that it began with.


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def digest_parts(parts: Sequence[Part], cache: Path) -> list[str]:
    """Returns a digest of each part's content and format."""
    hashes = iter(hash_files([part.path for part in parts if isinstance(part, File)], cache))
    return [
        digest(next(hashes) if isinstance(part, File) else part.digest, part.suffix in TABLE_SUFFIXES and part.suffix)
        for part in parts
    ]


def hash_files(paths: Sequence[Path], cache: Path) -> list[str]:
    """Returns each file's SHA-256. A file that was not touched is not read again."""
    record = cache / ".bert-engine-digests.json"  # data.cache may be a folder with files of the user's own.
    keys = [str(path.resolve()) for path in paths]
    stamps = [_stamp(path) for path in paths]

    def stale(known: dict[str, Any]) -> list[int]:
        return [index for index, key in enumerate(keys) if known.get(key, {}).get("stamp") != stamps[index]]

    known = read_json(record)
    if stale(known):
        with locked(cache / ".bert-engine-digests.lock"):
            known = read_json(record)
            for index in stale(known):
                known[keys[index]] = {"stamp": stamps[index], "sha256": _hash(paths[index])}
            write_json(record, known)
    return [known[key]["sha256"] for key in keys]


def _stamp(path: Path) -> list[int]:
    with File(path).open():  # It may be unreadable, which must not pass for a fault of the cache.
        return stamp(path)


def _hash(path: Path) -> str:
    if time.time_ns() - path.stat().st_ctime_ns < _CLOCK_TICK_NS:
        time.sleep(_CLOCK_TICK_NS / 1e9)
    content = hashlib.sha256()
    with File(path).open() as file:
        for block in blocks(file):
            content.update(block)
    return content.hexdigest()
