"""Lets the runs of a sweep share what does not differ between them, such as their tokenized examples."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_KEPT = 8
_kept: ContextVar[dict[Hashable, Any] | None] = ContextVar("kept", default=None)


@contextmanager
def reusing() -> Iterator[None]:
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def once(key: Hashable, make: Callable[[], T]) -> T:
    """Returns `make()`, or within `reusing` what it gave for this key before. Nobody may change the result."""
    if (kept := _kept.get()) is None:
        return make()
    kept[key] = kept.pop(key) if key in kept else make()
    if len(kept) > _MOST_KEPT:
        del kept[next(iter(kept))]
    return kept[key]
