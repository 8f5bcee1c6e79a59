"""Sums gradients over the processes, bucket by bucket, while the last backward of a step runs.

A forward never talks to another process, so processes may run different numbers of micro-batches, or none. A CUDA graph
holds no collective, only an event at which each bucket is complete. Every process therefore makes the same calls of
NCCL, whether it replays a graph, captures one or runs without, and whatever the size of its batch.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bert_engine.ops.amp import NO_GRADIENT
from bert_engine.runtime.slots import Slot, aligned

# Of what is left. Each bucket costs the host a launch, and the last ones have little backward to overlap.
_BUCKET_SHARE = 1 / 5
_SMALLEST_BUCKET, _LARGEST_BUCKET = 2**18, 2**25  # elements


class _Touch(torch.autograd.Function):
    """Leads a backward to parameters without giving them a gradient, so that the hooks of unused ones fire too."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Bucket(NamedTuple):
    values: Tensor
    parameters: list[Tensor]  # those that a backward may reach
    complete: Any  # a CUDA event that a graph may record, or None on a CPU


class Reduction:
    """Moves the step's totals and the slots' gradients into one buffer. Making it needs no other process.

    The layout follows from the module alone, so a resumed run sums in the order of an unbroken one.
    """

    def __init__(self, slots: Sequence[Slot], totals: Tensor) -> None:
        sizes = [aligned(slot.weight.numel()) for slot in slots]
        self.gradients = totals.new_full((aligned(len(totals)) + sum(sizes),), NO_GRADIENT)
        self.totals = self.gradients[: len(totals)].copy_(totals)
        # High priority: NCCL's few blocks then get the next multiprocessors that come free.
        self._stream = torch.cuda.Stream(totals.device, priority=-1) if totals.is_cuda else None
        self._buckets: list[_Bucket] = []
        start, end, members = 0, aligned(len(totals)), list[Tensor]()
        for slot, size in zip(reversed(slots), reversed(sizes), strict=True):  # as a backward meets them
            target = min(max((len(self.gradients) - start) * _BUCKET_SHARE, _SMALLEST_BUCKET), _LARGEST_BUCKET)
            if members and max(end - start, size) >= target:
                self._add_bucket(start, end, members)
                start, members = end, []
            slot.move_gradient(self.gradients[end : end + slot.weight.numel()])
            members.append(slot.parameter)
            end += size
        self._add_bucket(start, end, members)
        self._overlaps: bool | None = None  # None until a backward has shown that it reaches each parameter once
        self._started = 0  # buckets, in this step
        self._transfers: list[Any] = []

    @contextmanager
    def summing(self) -> Iterator[None]:
        """Goes around `backward`, or around the replay of a graph that holds it. Every process then has the sums."""
        self._started = 0
        try:
            yield
            self._start_sums(len(self._buckets))
        finally:
            if self._stream:
                torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
            while self._transfers:
                self._transfers.pop(0).wait()

    @torch.enable_grad()
    def backward(self, losses: Sequence[Tensor]) -> None:
        """Adds the gradients of `losses`, if any, and marks each bucket as soon as it is complete."""
        stream = torch.cuda.current_stream(self._stream.device) if self._stream else None
        homes = [index for index, bucket in enumerate(self._buckets) for _ in bucket.parameters]
        missing = [len(bucket.parameters) for bucket in self._buckets]
        marked = 0

        def on_gradient(home: int, *_: object) -> None:
            nonlocal marked
            missing[home] -= 1
            if home < marked:
                raise RuntimeError(
                    "backward reached a parameter again after the sum of its gradient over the processes had begun. "
                    "Use torch.utils.checkpoint with use_reentrant=False, or in every step"
                )
            while self._overlaps and marked < len(missing) and missing[marked] <= 0:
                self._mark_complete(marked, stream)
                marked += 1

        if losses:
            # New nodes each time: one that was kept would tie its parameter to the stream that it was made on.
            touch: Any = _Touch.apply(*(parameter for bucket in self._buckets for parameter in bucket.parameters))
            edges = zip(touch.grad_fn.next_functions, homes, strict=True)
            hooks = [node.register_hook(functools.partial(on_gradient, home)) for (node, _), home in edges]
            try:
                torch.autograd.backward([*losses, touch])
            finally:
                for hook in hooks:
                    hook.remove()
            # Reentrant checkpointing reaches parameters in further backwards of its own, so none is complete early.
            self._overlaps = self._overlaps is not False and not any(missing)
        for index in range(marked, len(self._buckets)):
            self._mark_complete(index, stream)

    def _add_bucket(self, start: int, end: int, members: Sequence[Tensor]) -> None:
        event = torch.cuda.Event(external=True) if self._stream else None
        self._buckets.append(_Bucket(self.gradients[start:end], [p for p in members if p.requires_grad], event))

    def _mark_complete(self, index: int, stream: Any) -> None:
        if self._stream:
            accumulating = torch.cuda.current_stream(self._stream.device)  # Autograd may have chosen another.
            with torch.cuda.stream(stream):
                self._buckets[index].complete.record()
                if torch.cuda.is_current_stream_capturing():
                    return
            if accumulating != stream:
                self._stream.wait_stream(accumulating)
        self._start_sums(index + 1)

    def _start_sums(self, count: int) -> None:
        """Starts the all-reduce of the first `count` buckets. It only sums, since the optimizer divides anyway."""
        buckets, self._started = self._buckets[self._started : count], count
        if self._stream is None:
            self._transfers += [dist.all_reduce(bucket.values, async_op=True) for bucket in buckets]
            return
        with torch.cuda.stream(self._stream):
            for bucket in buckets:
                self._stream.wait_event(bucket.complete)
                dist.all_reduce(bucket.values)
