"""One training step and one validation, each cut into this process's micro-batches."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.engine import Engine
from bert_engine.runtime.reports import PendingReport
from bert_engine.support.ahead import map_ahead
from bert_engine.training.clock import Leash, Moment
from bert_engine.training.signals import StopRequests

if TYPE_CHECKING:
    from bert_engine.training.datasets.base import Task

R = TypeVar("R")
B = TypeVar("B", bound="MicroBatch")
_BATCHES_AHEAD = 8


class MicroBatch(Protocol):
    """`shape` and `max_seqlen` tell apart all that a CUDA graph would bake in."""

    @property
    def shape(self) -> Hashable: ...
    @property
    def max_seqlen(self) -> int: ...
    @property
    def real_tokens(self) -> int: ...
    def to(self, device: torch.device) -> "MicroBatch": ...
    def clone(self) -> "MicroBatch": ...
    def pin_memory(self: B) -> B: ...
    def copy_(self, other: Any) -> Any: ...


class QueuedStep(NamedTuple):
    report: PendingReport
    tokens: int  # real ones, over all processes
    rows: int
    end: Moment


def micro_batches(rows: int, most: int, rank: int, size: int) -> list[range]:
    """One process's rows, in parts of nearly equal size.

    Every process gets as many parts, so that all can vote before each. Any empty ones come first.
    """
    own = range(rows * rank // size, rows * (rank + 1) // size)
    parts = -(-rows // (size * most))
    cuts = [len(own) * part // parts for part in range(parts + 1)]
    return sorted((own[start:stop] for start, stop in itertools.pairwise(cuts)), key=bool)


@contextmanager
def made_ahead(
    make: Callable[..., B], requests: Iterable[tuple[Any, ...]], device: torch.device
) -> Iterator[Iterator[B]]:
    """`make(*request)` for each request, from a thread. Copying one to the device does not wait."""
    with map_ahead(lambda request: make(*request), requests, threads=1, depth=_BATCHES_AHEAD) as ready:
        # The consumer's thread pins: a CUDA call from another would break the capture of a graph, and would go to
        # device 0. torch hands out a pinned block again only when the copy from it has finished.
        yield (batch.pin_memory() for batch in ready) if device.type == "cuda" else ready


class Step:
    """Iterating gives this process's micro-batches, on the host. A request to stop raises `Stopped` out of that."""

    def __init__(self, stepper: "Stepper", rows: int, parts: list[range], batches: list[Any]) -> None:
        self.trainer = stepper.trainer
        self.number, self.model, self.world = self.trainer.steps, self.trainer.module, self.trainer.world
        self.rows = rows  # over all processes
        self.parts = [part for part in parts if part]  # the rows of each micro-batch
        self.batches = batches  # all that iterating will give, for a task that looks ahead
        self.tokens = 0
        self.report: PendingReport | None = None
        self._stepper, self._all_parts, self._is_last = stepper, parts, False

    def __iter__(self) -> Iterator[Any]:
        for index, rows in enumerate(self._all_parts, 1):
            self._stepper.stop.check()
            if rows:
                batch, self._is_last = self._stepper.take(), index == len(self._all_parts)
                self.tokens += batch.real_tokens
                yield batch

    def learn(self, loss_of: Callable[..., Tensor], batch: MicroBatch, *tensors: Tensor, share: float) -> None:
        """The forward and backward of `loss_of(model, batch, *tensors)`. A step's shares add up to about 1."""
        with self._stepper.stop.interruptible():
            self._learn(loss_of, batch, tensors, share)
        self._stepper.leash.after_micro_batch()

    def _learn(
        self, loss_of: Callable[..., Tensor], batch: MicroBatch, tensors: Sequence[Tensor], share: float
    ) -> None:
        stepper, trainer = self._stepper, self.trainer
        function = stepper.bound.setdefault(loss_of, functools.partial(loss_of, self.model))
        graph = (batch.shape, batch.max_seqlen, *(tensor.shape for tensor in tensors)) if stepper.uses_graphs else False
        # Only for the one graph's sake: on a CPU a signal may break off a micro-batch, which it must not do an update.
        if self._is_last and graph:
            self.report = trainer.train_step(function, batch, *tensors, weight=share, graph=graph)
        else:
            trainer.accumulate(function, batch, *tensors, weight=share, last=self._is_last, graph=graph)


class Stepper:
    """Nothing in a step waits for what it has given the GPU."""

    def __init__(self, task: "Task[Any]", trainer: Engine, stop: StopRequests) -> None:
        self.trainer, self.stop, self.leash = trainer, stop, Leash(trainer.device)
        self.uses_graphs = bool(task.config.train.cuda_graph)
        self.bound: dict[Hashable, Callable[..., Tensor]] = {}  # The Engine knows a graph by its function.
        self._task, self._world = task, trainer.world
        self._ready: Iterator[MicroBatch] = iter(())
        self._ahead: deque[MicroBatch] = deque()

    @contextmanager
    def steps(self) -> Iterator[Iterator[QueuedStep]]:
        """Taking an item takes a step, from the Engine's next to the run's last."""
        task, steps = self._task, range(self.trainer.steps, self._task.config.total_steps)
        requests = ((step, rows) for step in steps for rows in self._parts(task.rows(step)) if rows)
        with made_ahead(task.batch, requests, self.trainer.device) as self._ready:
            # A whole step's batches are then kept ahead, each replaced as it is taken.
            for rows in self._parts(task.rows(steps[0])) if task.looks_ahead and steps else ():
                self.stop.check()
                self._ahead.extend(itertools.islice(self._ready, 1 if rows else 0))
            yield (self._step(task.rows(step)) for step in steps)

    def take(self) -> MicroBatch:
        self._ahead.extend(itertools.islice(self._ready, 1))
        return self._ahead.popleft()

    def _parts(self, rows: int) -> list[range]:
        return micro_batches(rows, self._task.config.train.micro_batch_size, self._world.rank, self._world.size)

    def _step(self, rows: int) -> QueuedStep:
        parts = self._parts(rows)
        needed = sum(map(bool, parts)) if self._task.looks_ahead else 0
        self._ahead.extend(itertools.islice(self._ready, max(0, needed - len(self._ahead))))
        step = Step(self, rows, parts, list(itertools.islice(self._ahead, needed)))
        self._task.train(step)
        report = step.report or self.trainer.update()
        return QueuedStep(report, sum(self._world.gather(step.tokens)), rows, Moment(self.trainer.device))


class Validator:
    """Runs a model in evaluation over rows that the processes share out in order."""

    def __init__(
        self,
        model: torch.nn.Module,
        world: World,
        evaluating: Callable[[], AbstractContextManager[Any]],
        most: int,
        stop: StopRequests | None = None,
    ) -> None:
        self.model, self.world, self.device = model, world, world.device
        self._evaluating, self._most, self._stop = evaluating, most, stop or StopRequests(world)

    def map(
        self, function: Callable[[Any, Any], R], rows: int, make: Callable[[range], MicroBatch], most: int | None = None
    ) -> list[R]:
        """`function(model, batch)` for each of this process's micro-batches of up to `most` rows, on the device."""
        parts, results = micro_batches(rows, most or self._most, self.world.rank, self.world.size), []
        with made_ahead(make, ((part,) for part in parts if part), self.device) as ready, self._evaluating():
            for part in parts:
                self._stop.check()
                if part:
                    with self._stop.interruptible():
                        results.append(function(self.model, next(ready).to(self.device)))
        return results
