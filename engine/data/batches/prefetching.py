"""Makes batches on a thread while the model works on earlier ones."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from engine.data.ahead import map_ahead
from engine.data.batches.batch import Batch
from engine.data.batches.steps import Batches

_DEPTH = 8


@contextmanager
def prefetch(batches: Batches, requests: Iterable[tuple[int, range]], pin: bool = False) -> Iterator[Iterator[Batch]]:
    """The batch of each (step, rows), in order. With `pin`, copying one to a GPU does not wait."""
    with map_ahead(lambda request: batches.batch(*request), requests, threads=1, depth=_DEPTH) as ready:
        # The consumer's thread pins: a CUDA call from another would break the capture of a graph, and would go to
        # device 0. torch hands out a pinned block again only when the copy from it has finished.
        yield map(Batch.pin_memory, ready) if pin else ready
