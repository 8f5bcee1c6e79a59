"""Runs the forward of a short step beside the update of the step before.

Such a forward leaves most of a GPU idle, and the update waits for memory. The update stays on the caller's stream, so
whatever reads the weights next sees all of it. It goes layer by layer, on a part of the multiprocessors. The next
micro-batch starts on a stream of its own, and each of its layers waits for its own weights only.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_STAGES = 6  # Between two, the forward may take multiprocessors that the next one then waits for.


class UpdateOverlap:
    """Stage 0 of an update is all that lies outside the fused layers, and each later stage is a few of those."""

    def __init__(self, layers: Sequence[nn.Module], rows: Sequence[Tensor]) -> None:
        """`rows` are the parameters in the order of the optimizer's table."""
        device = self._device = rows[0].device
        count, stages = min(_STAGES, len(layers)), dict[int, int]()  # by the id of a parameter
        self._layers = [(layer, 1 + number * count // len(layers)) for number, layer in enumerate(layers)]
        for layer, stage in reversed(self._layers):  # A parameter that layers share takes the earliest stage.
            stages |= dict.fromkeys(map(id, layer.parameters(recurse=False)), stage)
        self._spans: list[list[tuple[int, int]]] = [[] for _ in range(1 + count)]
        for stage, group in itertools.groupby(range(len(rows)), lambda row: stages.get(id(rows[row]), 0)):
            members = list(group)
            self._spans[stage].append((members[0], members[-1] + 1))
        self._stream = torch.cuda.Stream(device)
        self._done = [torch.cuda.Event(external=True) for _ in self._spans]
        for event in self._done:
            event.record(self._stream)  # A graph would leave out its wait for an event that does not exist yet.
        self._resumable: Hashable = None

    def apply(self, kernels: Any) -> None:
        """Runs AdamW's pass, once the step is decided."""
        stream = torch.cuda.current_stream(self._device)
        for stage, spans in enumerate(self._spans):
            for first, end in spans:
                # No layer can start before stage 1 has ended.
                kernels.apply_AdamW_to(first, end, in_background=stage > 1)
            self._done[stage].record(stream)

    def allow_early_start(self, state: Hashable) -> None:
        """Lets the next micro-batch start early, if it comes with the same `state`. None forbids that."""
        self._resumable = state

    @contextmanager
    def early(self, state: Hashable) -> Iterator[None]:
        """Goes around a micro-batch, whose forward must be under `awaiting_weights`."""
        callers = torch.cuda.current_stream(self._device)
        if state == self._resumable:
            self._stream.wait_event(self._done[0])
        else:
            self._stream.wait_stream(callers)
        self._resumable = None
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)

    @contextmanager
    def awaiting_weights(self) -> Iterator[None]:
        """Inside, a layer waits for the update of its parameters. What follows waits for the whole update."""
        reached = 0

        def reach(stage: int, *_: object) -> None:
            nonlocal reached
            if stage > reached:
                reached = stage
                torch.cuda.current_stream(self._device).wait_event(self._done[stage])

        hooks = [layer.register_forward_pre_hook(functools.partial(reach, stage)) for layer, stage in self._layers]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        reach(len(self._done) - 1)
