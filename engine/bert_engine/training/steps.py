"""Takes training steps, each cut into this process's micro-batches. Nothing waits for what it has given the GPU."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from bert_engine.data.batches import PackedBatch
from bert_engine.data.batches.feeding import made_ahead, made_in_turn, micro_batches
from bert_engine.runtime.distributed.votes import PendingNumber
from bert_engine.runtime.engine import Engine
from bert_engine.runtime.reports import PendingReport
from bert_engine.training.clock import RateLimiter, Timestamp
from bert_engine.training.datasets.base import TrainingData
from bert_engine.training.gradient_cache import GradientCache
from bert_engine.training.signals import StopRequests

_MOST_OVERLAPPED_TOKENS = 2048  # A larger forward fills the GPU, and leaves no room for the update beside it.


class QueuedStep(NamedTuple):
    report: PendingReport
    tokens: PendingNumber  # real ones, over all processes
    rows: int
    end: Timestamp


class Stepper:
    def __init__(self, data: TrainingData, trainer: Engine, stop: StopRequests) -> None:
        self.trainer, self._data, self._stop, self._world = trainer, data, stop, trainer.world
        self._limiter, self._uses_graphs = RateLimiter(trainer.device), bool(data.config.train.cuda_graph)
        self._loss = functools.partial(data.task.loss, trainer.module)  # The Engine knows a graph by its function.
        width = data.task.joint_width(trainer.module)
        self._cache = GradientCache(data.task, trainer, width, self._uses_graphs) if width else None
        self._looks_ahead = data.looks_ahead or self._cache is not None
        self._ready: Iterator[PackedBatch] = iter(())
        self._ahead: deque[PackedBatch] = deque()

    @contextmanager
    def steps(self) -> Iterator[Iterator[QueuedStep]]:
        """Taking an item takes a step, from the Engine's next to the run's last. A signal raises `Stopped`."""
        steps = range(self.trainer.steps, self._data.config.total_steps)
        requests = ((step, rows) for step in steps for rows in self._parts(step) if rows)
        made = made_in_turn if self._data.is_in_memory else made_ahead
        with made(self._data.batch, requests, self.trainer.device) as self._ready:
            # A whole step's batches are then kept ahead, each replaced as it is taken.
            for rows in self._parts(steps[0]) if self._looks_ahead and steps else ():
                self._stop.check()
                self._ahead.extend(itertools.islice(self._ready, 1 if rows else 0))
            yield map(self._step, steps)

    def _parts(self, step: int) -> list[range]:
        most = self._data.config.train.micro_batch_size
        return micro_batches(self._data.rows(step), most, self._world.rank, self._world.size)

    def _step(self, step: int) -> QueuedStep:
        parts, tokens, report = self._parts(step), 0, None
        loss_of, arguments = self._look_ahead(step, [part for part in parts if part])
        for index, rows in enumerate(parts, 1):
            self._stop.check()
            if rows:
                self._ahead.extend(itertools.islice(self._ready, 1))
                batch = self._ahead.popleft()
                tokens += batch.real_tokens
                with self._stop.interruptible():
                    report = self.learn(loss_of, batch, *next(arguments), last=index == len(parts))
                self._limiter.after_micro_batch()
        report = report or self.trainer.update()
        return QueuedStep(
            report, PendingNumber(self._world, tokens), self._data.rows(step), Timestamp(self.trainer.device)
        )

    def _look_ahead(self, step: int, parts: list[range]) -> tuple[Callable[..., Tensor], Iterator[tuple[Tensor, ...]]]:
        """Returns the step's loss function, and what it takes beside each batch."""
        needed = len(parts) if self._looks_ahead else 0
        self._ahead.extend(itertools.islice(self._ready, max(0, needed - len(self._ahead))))
        batches = list(itertools.islice(self._ahead, needed))
        if self._data.looks_ahead:
            self._data.balance(batches, self._world.gather)
        if self._cache and (self._world.size > 1 or len(batches) > 1):
            return self._cache.loss, self._cache.fill(self._data.examples(step), parts, batches)
        return self._loss, itertools.repeat(())

    def learn(
        self, loss_of: Callable[..., Tensor], batch: PackedBatch, *tensors: Tensor, last: bool
    ) -> PendingReport | None:
        """Runs the forward and backward of `loss_of(batch, *tensors)`. Returns a report if that took the update too."""
        graph = batch.shape if self._uses_graphs else False
        # Only for the one graph's sake: on a CPU a signal may break off a micro-batch, which it must not do an update.
        if last and graph and not tensors:
            short = batch.shape.tokens <= _MOST_OVERLAPPED_TOKENS
            return self.trainer.run_step(loss_of, batch, weight=batch.share, graph=graph, short=short)
        if last and graph:
            return self.trainer.train_step(loss_of, batch, *tensors, weight=batch.share, graph=graph)
        self.trainer.accumulate(loss_of, batch, *tensors, weight=batch.share, last=last, graph=graph)
        return None
