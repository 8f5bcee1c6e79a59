"""Shares rows out among processes and micro-batches, and makes the batches ahead of their use."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bert_engine.data.batches.packed import PackedBatch
from bert_engine.support.ahead import map_ahead

_BATCHES_AHEAD = 8


def micro_batches(rows: int, most: int, rank: int, size: int) -> list[range]:
    """Returns one process's rows, in parts of nearly equal size.

    Every process gets as many parts, so that all can vote before each. Any empty ones come first.
    """
    own = range(rows * rank // size, rows * (rank + 1) // size)
    parts = -(-rows // (size * most))
    cuts = [len(own) * part // parts for part in range(parts + 1)]
    return sorted((own[start:stop] for start, stop in itertools.pairwise(cuts)), key=bool)


@contextmanager
def made_ahead(
    make: Callable[..., PackedBatch], requests: Iterable[tuple[Any, ...]], device: torch.device
) -> Iterator[Iterator[PackedBatch]]:
    """Yields `make(*request)` for each request, made by a thread. Copying one to the device does not wait."""
    with map_ahead(lambda request: make(*request), requests, threads=1, depth=_BATCHES_AHEAD) as ready:
        # The consumer's thread pins: a CUDA call from another would break the capture of a graph, and go to device 0.
        yield _pinned(ready, device)


@contextmanager
def made_in_turn(
    make: Callable[..., PackedBatch], requests: Iterable[tuple[Any, ...]], device: torch.device
) -> Iterator[Iterator[PackedBatch]]:
    """`made_ahead` without the thread, which for small arrays costs more in waits for Python's lock than it saves."""
    yield _pinned(itertools.starmap(make, requests), device)


def _pinned(batches: Iterator[PackedBatch], device: torch.device) -> Iterator[PackedBatch]:
    """torch hands out a pinned block again only when the copy from it has finished."""
    return map(PackedBatch.pin_memory, batches) if device.type == "cuda" else batches
