"""Runs functions from CUDA graphs, one for each size of their inputs."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bert_engine.native import extension
from bert_engine.runtime.inputs import cloned, moved, signature
from bert_engine.support.torch_private import leave_graph_pool

_MOST_GRAPHS = 128
_LARGEST_KEPT_POOL = 1 / 8  # of the device's memory


class _Recording(NamedTuple):
    graph: Any
    data: list[Any]  # where the graph reads its inputs
    result: Any  # where it leaves what the function returned


class Graphs:
    """All graphs share one memory pool, since they never run at once. A result therefore lasts until the next run.

    A function is warmed up by an eager run, outside the pool, which lets it set up whatever it keeps. That is needed
    again only for larger inputs: smaller ones are captured at once, into the memory that the larger have left.
    """

    def __init__(self, device: torch.device, always_warm_up: bool = False) -> None:
        self._device, self._always_warm_up = device, always_warm_up
        self._recordings: dict[Hashable, _Recording] = {}
        self._largest: dict[Hashable, int] = {}  # the bytes of input that each family was warmed up on
        self._stream: Any = None
        self._pool: Any = None
        self._pool_bytes = 0
        self._uncapturable: set[Hashable] = set()  # families
        self._has_warned = False

    def run(self, key: Hashable, work: Callable[..., Any], inputs: Sequence[Any], family: Hashable = None) -> Any:
        """Runs `work(*inputs)`, with inputs from any device. Calls of one `family` run the same code on other sizes.

        `family` and `key` must tell apart all that a graph bakes in, but for the inputs' constants and tensors' shapes.
        """
        data: list[Any] = []
        key = family, key, signature(tuple(inputs), data)
        with torch.cuda.device(self._device):
            recording = self._recordings.get(key)
            if recording is None:
                return self._run_unrecorded(key, family, work, tuple(inputs))
            with torch.no_grad():
                for static, given in zip(recording.data, data, strict=True):
                    static.copy_(given, non_blocking=True) if isinstance(static, Tensor) else static.copy_(given)
            recording.graph.replay()
            return recording.result

    def _run_unrecorded(self, key: Hashable, family: Hashable, work: Callable[..., Any], inputs: Any) -> Any:
        inputs = moved(inputs, self._device)
        if family in self._uncapturable:
            return work(*inputs)
        if len(self._recordings) >= _MOST_GRAPHS:
            self._warn_of_too_many()
            return work(*inputs)
        before = self._bytes("allocated_bytes.all.allocated")
        with torch.inference_mode(False), torch.no_grad():
            static = cloned(inputs)
        size = self._bytes("allocated_bytes.all.allocated") - before

        if size <= self._largest.get(family, -1) and not self._always_warm_up:
            with suppress(RuntimeError):  # It needs a warm-up after all, as a module that compiles anew does.
                self._recordings[key] = self._capture(work, static)
            if key in self._recordings:
                self._recordings[key].graph.replay()
                return self._recordings[key].result

        # The real call is the warm-up, and a capture runs nothing, so there is no effect to undo.
        if size > self._largest.get(family, size):
            self._give_up_a_large_pool()
        with self._on_own_stream():  # Autograd ties a parameter to a stream for as long as any loss of it is kept.
            result = work(*inputs)
        self._largest[family] = max(size, self._largest.get(family, 0))
        extension().release_workspaces()  # A graph has scratch memory of its own.
        torch.cuda.empty_cache()
        try:
            self._recordings[key] = self._capture(work, static)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._uncapturable.add(family)
            warnings.warn(
                "the function cannot be captured in a CUDA graph, so it runs without one. It must not read a tensor's "
                f"values on the host, as .item(), `if tensor` and indexing by a mask do. ({error!s:.300})",
                stacklevel=2,
            )
        return result

    def _capture(self, work: Callable[..., Any], static: Any) -> _Recording:
        """Captures without `torch.cuda.graph`, which waits for the device and empties its caches each time."""
        if not self._recordings:
            self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0
        graph, before = torch.cuda.CUDAGraph(), self._bytes("reserved_bytes.all.current")
        with self._on_own_stream(), _without_collection():
            # Relaxed: a loader's thread may pin memory meanwhile, and a library may load a kernel.
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                result = work(*static)
            except BaseException:
                with suppress(RuntimeError):
                    self._end_capture(graph)
                raise
            self._end_capture(graph)
        self._pool_bytes += self._bytes("reserved_bytes.all.current") - before
        data: list[Any] = []
        signature(static, data)
        return _Recording(graph, data, result)

    def _end_capture(self, graph: Any) -> None:
        """Also resets torch's allocator and generator after a failure, or they would go on as if capturing."""
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                leave_graph_pool(torch.cuda.current_device(), self._pool)
            harmless = torch.cuda.CUDAGraph()
            harmless.capture_begin(capture_error_mode="relaxed")
            torch.zeros(1, device=self._device)
            harmless.capture_end()
            raise

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Orders its stream with the caller's. A capture needs that too: its start writes what queued replays read."""
        callers, self._stream = torch.cuda.current_stream(), self._stream or torch.cuda.Stream()
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)

    def _give_up_a_large_pool(self) -> None:
        """Frees a large pool for the warm-up of larger inputs. Its graphs are captured anew when next used."""
        free, total = torch.cuda.mem_get_info()
        if self._pool_bytes > min(total * _LARGEST_KEPT_POOL, free / 3):
            self._recordings.clear()
            torch.cuda.empty_cache()

    def _warn_of_too_many(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"there are {_MOST_GRAPHS} CUDA graphs, so further sizes run without one. Round the inputs up to a few "
                "sizes, pass numbers that change as tensors, and pass the same function at each call",
                stacklevel=2,
            )

    def _bytes(self, statistic: str) -> int:
        return torch.cuda.memory_stats(self._device)[statistic]


@contextmanager
def _without_collection() -> Iterator[None]:
    """A dead graph that is collected during a capture breaks it, and collecting first takes longer than the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
