"""Replays a micro-batch's forward and backward from CUDA graphs."""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from engine.native import extension


@dataclass
class _Recording:
    work: Callable[..., None]
    inputs: list[Any]  # where the graph reads them
    activation_bytes: int
    graph: Any = None


class Graphs:
    """One graph for each key, all in one memory pool: they never run at once, and leave their results elsewhere."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recordings: dict[Hashable, _Recording] = {}
        self._stream: Any = None

    def run(self, key: Hashable, work: Callable[..., None], inputs: Sequence[Any]) -> None:
        """Has the effect of `work(*inputs)`. Each input has `clone` and `copy_`, as a tensor does."""
        with torch.cuda.device(self._device):
            recording = self._recordings.get(key)
            if recording is None:
                self._run_and_record(key, work, inputs)
                return
            for static, given in zip(recording.inputs, inputs, strict=True):
                static.copy_(given)
            recording.graph.replay()

    def _run_and_record(self, key: Hashable, work: Callable[..., None], inputs: Sequence[Any]) -> None:
        """The real micro-batch is the warm-up, and a capture runs nothing, so there is no effect to undo."""
        # The earlier graphs give their pool up, or the eager run would need as much again beside it.
        recordings, self._recordings = self._recordings, {}
        for recording in recordings.values():
            recording.graph = None
        gc.collect()  # Now, since a dead graph that is collected during a capture breaks it.
        torch.cuda.empty_cache()

        before = self._bytes_ever_allocated()
        work(*inputs)
        recordings[key] = _Recording(work, [given.clone() for given in inputs], self._bytes_ever_allocated() - before)

        extension().release_workspaces()  # A graph has scratch memory of its own.

        # The largest first: the others then fit into the blocks that it has left.
        self._stream = self._stream or torch.cuda.Stream()
        pool = torch.cuda.graph_pool_handle()
        for recording in sorted(recordings.values(), key=lambda recording: -recording.activation_bytes):
            recording.graph = torch.cuda.CUDAGraph()
            # thread_local: a loader's thread may pin memory meanwhile.
            with torch.cuda.graph(recording.graph, pool, self._stream, capture_error_mode="thread_local"):
                recording.work(*recording.inputs)
        self._recordings = recordings

    def _bytes_ever_allocated(self) -> int:
        return torch.cuda.memory_stats(self._device)["allocated_bytes.all.allocated"]
