"""Scores a stream of rows, with reading, tokenizing, the device and writing all at work at once.

The caller's thread reads and launches. Other threads do only work that leaves Python's lock free, since each launch
needs that lock, and would wait milliseconds for a thread that runs Python.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from bert_engine.data.batches import PackedBatch
from bert_engine.data.examples.examples import Examples
from bert_engine.inference.predictor import Predictor
from bert_engine.support.ahead import map_ahead
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Row, Task

K = TypeVar("K")
R = TypeVar("R")
Chunk = tuple[Task[Any], Sequence[Row]] | UserError | None  # Rows, the error that reading them gave, or a mere mark.

# A chunk has at most so many rows and about so many characters. The first are smaller, so that a GPU starts soon.
_CHUNK = {"cuda": (8192, 1 << 21), "cpu": (512, 1 << 17)}
_FIRST_CHARACTERS, _ROWS_AT_ONCE = 1 << 17, 32
_THREADS = {"cuda": 3, "cpu": 1}


class Scored(NamedTuple):
    rows: Sequence[Row]
    examples: Examples
    outputs: Tensor  # on the host


def in_chunks(rows: Iterable[Row], device: torch.device) -> Iterator[list[Row]]:
    """The cuts follow from the rows alone, so a file is scored in the same batches whenever its turn comes."""
    rows, (most_rows, most_characters), limit = iter(rows), _CHUNK[device.type], _FIRST_CHARACTERS
    while True:
        chunk, characters = list[Row](), 0
        while len(chunk) < most_rows and characters < limit and (some := list(itertools.islice(rows, _ROWS_AT_ONCE))):
            chunk += some
            characters += sum(map(operator.length_hint, itertools.chain.from_iterable(some)))
        if not chunk:
            return
        yield chunk
        limit = min(2 * limit, most_characters)


def score_chunks(
    predictor: Predictor,
    lock: AbstractContextManager[Any],
    chunks: Iterable[tuple[K, Chunk]],
    finish: Callable[[K, Scored], R],
) -> Iterator[tuple[K, R | UserError | None]]:
    """Yields for each chunk, in order, its key and the result of `finish`, or else the chunk's error or its None."""
    device, threads = predictor.world.device, _THREADS[predictor.world.device.type]

    @_stage
    def prepare(_: K, task: Task[Any], rows: Sequence[Row]) -> tuple[Any, ...]:
        own, examples = predictor if task is predictor.task else replace(predictor, task=task), task.prepare(rows)
        return own, rows, examples, own.batches(examples)

    @_stage
    def launch(_: K, own: Predictor, rows: Sequence[Row], examples: Examples, batches: list[PackedBatch]) -> Any:
        with lock:
            outputs = own.run(batches)
        if device.type != "cuda":
            return Scored(rows, examples, outputs), None
        outputs, copied = outputs.to("cpu", non_blocking=True), torch.cuda.Event(blocking=len(batches) > 1)
        copied.record(torch.cuda.current_stream(device))
        return Scored(rows, examples, outputs), copied

    @_stage
    def collect(key: K, scored: Scored, copied: Any) -> R:
        if copied:
            copied.synchronize()
        check_finite(scored.outputs, predictor.task.source.name)
        return finish(key, scored)

    chunks = iter(chunks)
    first = list(itertools.islice(chunks, 2))
    if len(first) < 2:  # Threads would take longer than a short text does.
        yield from (collect(launch(prepare(chunk))) for chunk in first)
        return
    with (
        map_ahead(prepare, itertools.chain(first, chunks), threads, threads + 1) as prepared,
        map_ahead(collect, map(launch, prepared), threads, threads + 1) as finished,
    ):
        yield from finished


def or_raise(results: Iterable[tuple[Any, R | UserError | None]]) -> Iterator[R]:
    """Yields the results of `score_chunks` without their keys and marks, up to the first error, which it raises."""
    for _, result in results:
        if isinstance(result, UserError):
            raise result
        if result is not None:
            yield result


def _stage(work: Callable[..., Any]) -> Callable[[tuple[Any, Any]], tuple[Any, Any]]:
    """Makes `work` take and give a key with its state. An error becomes the state, which later stages hand on."""

    def run(item: tuple[Any, Any]) -> tuple[Any, Any]:
        key, state = item
        try:
            return key, work(key, *state) if isinstance(state, tuple) else state
        except UserError as error:
            return key, error

    return run


def check_finite(outputs: Tensor, name: str) -> Tensor:
    if not (np.isfinite(outputs.numpy()).all() if outputs.is_cpu else outputs.isfinite().all()):
        raise UserError(f"{name} gives values that are not finite; try engine.precision=fp32")
    return outputs
