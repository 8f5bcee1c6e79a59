"""Reads and writes a cache's small files, and tells whether a file has changed."""

import json
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from zlib_ng import zlib_ng

from bert_engine.support.atomic import replacing

_BLOCK = 1 << 26  # bytes. Beside busy Python code, a thread waits 5 ms for the GIL after each call on a block.


def sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=1), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Returns {} for a file that is missing or damaged, since all that a cache holds can be made again."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def is_taken(path: Path) -> bool:
    """Returns whether there is a file, or a folder that is not empty."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def stamp(path: Path) -> list[int]:
    """Returns the size and the times, with that of the inode's last change, which no copy can keep."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def blocks(file: IO[bytes], size: int = sys.maxsize) -> Iterator[memoryview]:
    """Yields the file's next `size` bytes, or as many as it has. Each block overwrites the one before."""
    buffer = memoryview(mmap.mmap(-1, _BLOCK, mmap.MAP_PRIVATE))  # Only the pages that are filled take memory.
    while size > 0 and (count := file.readinto(buffer[:size])):  # type: ignore[attr-defined]
        yield buffer[:count]
        size -= count


def checksum(path: Path, start: int = 0, stop: int | None = None, crc: int = 0) -> int:
    """Returns the CRC-32 of a stretch of a file, going on from the `crc` of what stands before it."""
    with path.open("rb") as file:
        for block in blocks(file, (path.stat().st_size if stop is None else stop) - file.seek(start)):
            crc = zlib_ng.crc32(block, crc)
    return crc


def signature(path: Path) -> list[int]:
    """Returns a file's size and checksum, which a copy keeps and an edit does not, whatever its date."""
    try:
        return [path.stat().st_size, checksum(path)]
    except OSError:
        return []  # Reading it will give the cause.
