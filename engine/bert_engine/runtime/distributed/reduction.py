"""Sums gradients over processes with torch's DDP, while the last backward of a step runs.

DDP wraps the parameters alone, not the module, and is armed just before that backward. So a forward never talks to
another process, and processes may run different numbers of micro-batches, or none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class _Touch(torch.autograd.Function):
    """Leads a backward to parameters without giving them a gradient, so that DDP's hooks fire for unused ones too."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Parameters(nn.ParameterList):
    def __call__(self) -> None:
        """DDP's forward, which arms it, needs something to call."""


@dataclass
class _Transfers:
    rehearsing: bool = True
    started: list[Any] = field(default_factory=list)


def _start_sum(transfers: _Transfers, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A sum in place, where DDP's own hook would first divide. The optimizer's pass divides anyway."""
    if not transfers.rehearsing:
        transfers.started.append(dist.all_reduce(bucket.buffer(), async_op=True))
    result: torch.futures.Future[Tensor] = torch.futures.Future()
    result.set_result(bucket.buffer())
    return result


def _layout(parameters: Sequence[nn.Parameter]) -> list[tuple[int, int]]:
    return [(id(parameter), cast(Tensor, parameter.grad).data_ptr()) for parameter in parameters]


class Reduction:
    """Takes the first process's values, and moves each parameter's `.grad`, which must be set, into DDP's buckets."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        self._transfers = _Transfers()
        self._ddp = DistributedDataParallel(_Parameters(parameters), gradient_as_bucket_view=True)
        self._ddp.register_comm_hook(self._transfers, _start_sum)
        self._settle_buckets()
        self._layout = _layout(parameters)

    def serves(self, parameters: Sequence[nn.Parameter]) -> bool:
        """Whether these are still its parameters, with their gradients in its buckets."""
        return _layout(parameters) == self._layout

    @torch.enable_grad()
    def _settle_buckets(self) -> None:
        """DDP lays its buckets out anew after its first backward, in the order in which that met the parameters.

        Rehearsing gets this over with: no gradient moves later, and a resumed run sums in the order of an unbroken one.
        Backward meets the last of this order first. Odd sizes go to the buckets' ends, which keeps the rest aligned.
        """
        order = sorted(self._parameters, key=lambda parameter: math.gcd(parameter.numel(), 64))
        for _ in range(2):
            self._ddp()
            torch.autograd.backward([_Touch.apply(parameter) for parameter in order])
        self._transfers.rehearsing = False

    @torch.enable_grad()
    def backward(self, losses: Sequence[Tensor]) -> None:
        """Adds the gradients of `losses`, if any, and leaves every process with the sum over all of them."""
        self._ddp()
        torch.autograd.backward([*losses, _Touch.apply(*self._parameters)])
        while self._transfers.started:
            self._transfers.started.pop(0).wait()  # With NCCL it is the stream that waits, not the host.
