"""Cuts a stream into chunks that keep a tokenizer's threads busy, and are so small that their memory does not count."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_ROWS, _CHARACTERS = 2048, 1 << 19


def chunked(rows: Iterable[T]) -> Iterator[list[T]]:
    """Takes rows of cells."""
    return cut(rows, _characters_of, _ROWS, _CHARACTERS)


def cut(items: Iterable[T], size_of: Callable[[T], int], most_items: int, most_size: int) -> Iterator[list[T]]:
    """A chunk ends with the item that takes it beyond `most_size`."""
    items = iter(items)
    while True:
        chunk, size = [], 0
        for item in itertools.islice(items, most_items):
            chunk.append(item)
            size += size_of(item)
            if size > most_size:
                break
        if not chunk:
            return
        yield chunk


def _characters_of(row: Any) -> int:
    return sum(len(cell) if isinstance(cell, str | list) else 0 for cell in row)
