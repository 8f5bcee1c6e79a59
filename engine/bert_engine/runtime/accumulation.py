"""Gathers one step's gradients, over its micro-batches and over the processes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from bert_engine.ops.amp import use_buffers
from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.optimizers.optimizer import Optimizer
from bert_engine.runtime.parameters import Parameters


class Accumulation:
    """How far this process is into a step. Each step has a new one."""

    def __init__(self, parameters: Parameters, optimizer: Optimizer, world: World, estimates_weight: bool) -> None:
        self._parameters, self._optimizer, self._world = parameters, optimizer, world
        self.micro_batches = 0  # finished ones
        self.forwards: Counter[str] = Counter()  # in this micro-batch, by kind
        self.begun = False  # a backward has run
        self.reduced = False  # the gradients are sums over all processes
        self.graphed = False  # a micro-batch has run from a CUDA graph
        # This process's estimate of the first step's weight, until all have agreed on one.
        self._estimate = torch.ones((), dtype=torch.float64, device=world.device) if estimates_weight else None

    def begin(self, estimate: float | Tensor) -> None:
        """Comes before each backward, with what the whole step would weigh if its micro-batches were like this one.

        Gradients are divided by about a step's weight, which keeps fp16 in range. Only the first has to estimate it.
        """
        if self._estimate is not None and not self.begun:
            self._optimizer.expect_weight(self._estimate.fill_(estimate))
        self.begun = True

    def agree_on_scale(self) -> None:
        """Brings the gradients of the first step to one scale in all processes, before they are first summed."""
        estimate, self._estimate = self._estimate, None
        if estimate is not None and self._world.size > 1:
            with self._world.waiting():
                dist.all_reduce(estimate)
            self._parameters.scale_gradients(self._optimizer.expect_weight(estimate / self._world.size))

    @contextmanager
    def summing(self, last: bool) -> Iterator[None]:
        """Goes around `backward` or its replay. After the `last` of a step, the gradients are summed."""
        if self.reduced and not self._world.is_main:
            self._parameters.clear_gradients()  # A further backward: what was summed already must count once.
        self.reduced = False
        if last and (reduction := self._parameters.reduction):
            self.agree_on_scale()
            with self._world.waiting(), reduction.summing():
                yield
            self.reduced = True
        else:
            yield

    def backward(self, losses: Sequence[Tensor], weight: float | Tensor, last: bool) -> None:
        """Changes nothing on the host, so that a CUDA graph can hold it."""
        losses = [self._optimizer.weigh(loss, weight) for loss in losses]
        with use_buffers(self._parameters.buffers):
            if last and self._parameters.reduction:
                self._parameters.reduction.backward(losses)
            elif losses:
                torch.autograd.backward(losses)

    def end_micro_batch(self) -> None:
        self.micro_batches += 1
        self.forwards.clear()
