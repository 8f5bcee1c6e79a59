"""Times a device's work without waiting for it."""

import time
from collections import deque

import torch

_MOST_QUEUED = 24


class Timestamp:
    """When the device finishes what it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._time, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def has_passed(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Timestamp") -> float:
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self.wait()
        return earlier._event.elapsed_time(self._event) / 1000


class RateLimiter:
    """Keeps the host a bounded way ahead of a GPU, which so never idles, yet is soon done when the run must stop."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._queued: deque[Timestamp] = deque()

    def after_micro_batch(self) -> None:
        self._queued.append(Timestamp(self._device))
        if len(self._queued) > _MOST_QUEUED:
            self._queued.popleft().wait()
