"""Tells whether text has changed, by its content and not by its path."""

import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.data.disk import locked, read_json, write_json
from engine.data.files.documents import FORMAT_OF_SUFFIX, open_file
from engine.data.files.finding import content_suffix

# Two writes within one tick of the file system's clock leave the same time stamp.
_CLOCK_TICK_NS = 20_000_000


@dataclass(frozen=True)
class Fingerprints:
    """What a run's batches are made of. A checkpoint keeps them."""

    text: str
    tokenizer: str


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def digest_files(paths: Sequence[Path], cache: Path) -> list[str]:
    """One digest a file, of its bytes and of how they are read. A file that was not touched is not read again."""
    record = cache / "digests.json"
    keys = [str(path.resolve()) for path in paths]
    stamps = [_stamp(path) for path in paths]

    def stale(known: dict[str, Any]) -> list[int]:
        return [index for index, key in enumerate(keys) if known.get(key, {}).get("stamp") != stamps[index]]

    known = read_json(record)
    if stale(known):
        with locked(cache / "digests.lock"):
            known = read_json(record)
            for index in stale(known):
                known[keys[index]] = {"stamp": stamps[index], "sha256": _hash(paths[index])}
            write_json(record, known)
    formats = [FORMAT_OF_SUFFIX.get(content_suffix(path)) for path in paths]
    return [digest(known[key]["sha256"], kind) for key, kind in zip(keys, formats, strict=True)]


def _stamp(path: Path) -> list[int]:
    """With the time of the last change to the inode, which a copy that keeps the modification time cannot keep."""
    with open_file(path):
        status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _hash(path: Path) -> str:
    if time.time_ns() - path.stat().st_ctime_ns < _CLOCK_TICK_NS:
        time.sleep(_CLOCK_TICK_NS / 1e9)
    content = hashlib.sha256()
    with open_file(path) as file:
        while block := file.read(1 << 20):
            content.update(block)
    return content.hexdigest()
