"""Locks between processes and threads. The kernel frees one when its holder ends, however that happens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from filelock import Timeout as LockBusy

__all__ = ["LockBusy", "locked", "try_lock"]


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Waits, however long, to be the only holder. `on_wait` is called first if there is another."""
    try:
        acquired = try_lock(path)
    except LockBusy:
        on_wait()
        acquired = FileLock(path, thread_local=False).acquire()
    with acquired:
        yield


def try_lock(path: Path) -> AbstractContextManager[Any]:
    """Takes the lock until the `with` block ends, or raises LockBusy at once."""
    return FileLock(path, thread_local=False).acquire(blocking=False)
