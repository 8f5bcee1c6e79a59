"""metrics.jsonl: a run's numbers, one JSON object a line."""

import json
import math
import mmap
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from bert_engine.support.disk import sync

_MOST_UNWRITTEN = 1 << 24  # bytes; lines beyond them are dropped until the disk has room again


class MetricsFile:
    """Opening it at the step that the run goes on from drops whatever was logged after that step."""

    def __init__(self, path: Path, step: int) -> None:
        self._file, self._unwritten = path.open("ab", buffering=0), bytearray()
        with closing(_records_backwards(path)) as records:
            size, kept = next((found for found in records if step and found[1]["step"] <= step), (0, {}))
        self._file.truncate(size)
        self.validated = kept.get("step") == step and "valid_loss" in kept

    def write(self, record: Mapping[str, float]) -> None:
        """JSON has no NaN, so what is not finite is written as null. What fails is tried again with the next line."""
        if len(self._unwritten) < _MOST_UNWRITTEN:
            finite = {name: value if math.isfinite(value) else None for name, value in record.items()}
            self._unwritten += json.dumps(finite).encode() + b"\n"
        self._flush()

    def sync(self) -> None:
        """Forces the lines to the disk, since a checkpoint must not outlive the lines of its steps in a power cut."""
        self._flush()
        sync(self._file)

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        while self._unwritten:
            del self._unwritten[: self._file.write(self._unwritten)]


def parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def last_metrics(path: Path, up_to: float = math.inf) -> dict[str, Any]:
    """Returns the last step's lines, of training and of validation, as one mapping."""
    merged: dict[str, Any] = {}
    with closing(_records_backwards(path)) as records:
        for _, record in records:
            if record["step"] > up_to:
                continue
            if merged.get("step", record["step"]) != record["step"]:
                break
            merged = record | merged
    return merged


def last_logged_step(path: Path) -> int:
    with closing(_records_backwards(path)) as records:
        return next((record["step"] for _, record in records), 0)


def read_records(path: Path, size: int) -> Iterator[dict[str, Any]]:
    """Yields the records in the first `size` bytes, which stay as they are while the run appends."""
    with path.open("rb") as file:
        while file.tell() < size and (line := file.readline()):
            if record := parse(line):
                yield record


def _records_backwards(path: Path) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """Yields each whole line's end and record, the last first. A kill may have left half a line after them."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            if record := parse(text[start:end]):
                yield end, record
            end = start
