"""Reads each step's report once the device has finished it, and logs it."""

import math
import resource
import sys
from collections import deque
from collections.abc import Mapping

import torch

from engine.runtime.reports import StepReport
from engine.training.clock import Moment
from engine.training.config import RunConfig
from engine.training.display import Display
from engine.training.metrics import Metrics
from engine.training.steps import QueuedStep


class Journal:
    """Only the first process has `metrics`. The speed counts logging, but not validation or checkpoints."""

    def __init__(self, config: RunConfig, device: torch.device, display: Display, metrics: Metrics | None) -> None:
        self._config, self._device, self._display, self._metrics = config, device, display, metrics
        self._queued: deque[QueuedStep] = deque()
        self._steps, self._tokens, self._seconds = 0, 0, 0.0  # since the last line
        self.latest: StepReport | None = None
        self.is_diverging = False  # by the last loss; a gradient that overflows is only fp16's routine
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = Moment(self._device)

    def add(self, step: QueuedStep) -> None:
        """Never waits."""
        self._queued.append(step)
        while self._queued and self._queued[0].end.has_come():
            self._log(self._queued.popleft())

    def catch_up(self) -> None:
        while self._queued:
            self._log(self._queued.popleft())

    def add_validation(self, step: int, results: Mapping[str, float]) -> None:
        self.is_diverging |= not math.isfinite(results["valid_loss"])
        if self._metrics:
            self._metrics.write({"step": step, **results})

    def _log(self, step: QueuedStep) -> None:
        report = self.latest = step.report.result()
        self.is_diverging = not math.isfinite(report.loss)
        self._steps += 1
        self._tokens += step.tokens
        self._seconds += step.end.seconds_since(self._since)
        self._since = step.end
        speed = self._tokens / self._seconds
        logged = report.step % self._config.train.log_every == 0 or report.step == self._config.total_steps
        self._display.advance(report.step, report.loss, speed, self._seconds / self._steps, logged)
        if not logged:
            return
        self._steps, self._tokens, self._seconds = 0, 0, 0.0
        if self._metrics:
            self._metrics.write(
                {
                    "step": report.step,
                    "loss": report.loss,
                    "tokens_per_second": round(speed, 1),
                    "learning_rate": report.rate,
                    "gradient_norm": report.gradient_norm,
                    "loss_scale": report.loss_scale,
                    "skipped_steps": report.skipped_steps,
                    "memory_gib": round(_peak_memory(self._device) / 2**30, 3),
                }
            )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
