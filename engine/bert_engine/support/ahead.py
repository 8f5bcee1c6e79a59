"""Works ahead of a consumer, on threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int, depth: int) -> Iterator[Iterator[R]]:
    """Works like `map`, with up to `depth` results on their way. `Executor.map` would take all the items at once."""
    pool = ThreadPoolExecutor(threads)

    def results() -> Iterator[R]:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
