"""Reads each step's report once the device has finished it, and logs it."""

import resource
import sys
from collections import Counter, deque
from collections.abc import Mapping

import torch

from bert_engine.training.clock import Timestamp
from bert_engine.training.datasets.base import TrainingData
from bert_engine.training.health import Health
from bert_engine.training.logging.display import Display
from bert_engine.training.logging.logs import Logs
from bert_engine.training.steps import QueuedStep


class Journal:
    """Only the first process has `logs`. The time counts logging and graph capture, but no validation or checkpoint."""

    def __init__(
        self,
        data: TrainingData,
        device: torch.device,
        display: Display,
        logs: Logs | None,
        health: Health,
        seconds: float,
    ) -> None:
        self._data, self._device, self._display, self._logs, self._health = data, device, display, logs, health
        self._queued: deque[QueuedStep] = deque()
        self._done: Counter[str] = Counter()  # since the last line
        self._logged_seconds = self.seconds = seconds
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = Timestamp(self._device)

    def add(self, step: QueuedStep) -> None:
        """Queues a step's report, without waiting for the device."""
        self._queued.append(step)
        while self._queued and self._queued[0].end.has_passed():
            self._log(self._queued.popleft())

    def catch_up(self) -> None:
        while self._queued:
            self._log(self._queued.popleft())

    def add_validation(self, step: int, results: Mapping[str, float]) -> None:
        self._display.say_of_step(step, self._data.describe_scores(results))
        if self._logs:
            self._logs.write({"step": step, **results, "seconds": round(self.seconds, 4)})

    def _log(self, step: QueuedStep) -> None:
        report, config, done = step.report.result(), self._data.config, self._done
        self._health.add_step(report)
        done.update(steps=1, tokens=step.tokens.result(), examples=step.rows)
        self.seconds += step.end.seconds_since(self._since)
        self._since, elapsed = step.end, max(self.seconds - self._logged_seconds, 1e-9)
        units = list(dict.fromkeys(("tokens", self._data.unit)))
        logged = report.step % config.train.log_every == 0 or report.step == config.total_steps
        speed = done[units[-1]] / elapsed
        self._display.advance(report.step, report.loss, speed, units[-1], elapsed / done["steps"], logged)
        if not logged:
            return
        self._done, self._logged_seconds = Counter(), self.seconds
        if self._logs:
            self._logs.write(
                {
                    "step": report.step,
                    "loss": report.loss,
                    **{f"{unit}_per_second": round(done[unit] / elapsed, 1) for unit in units},
                    "learning_rate": report.rate,
                    "gradient_norm": report.gradient_norm,
                    "loss_scale": report.loss_scale,
                    "skipped_steps": report.skipped_steps,
                    "memory_gib": round(_peak_memory(self._device) / 2**30, 3),
                    "seconds": round(self.seconds, 4),
                }
            )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
