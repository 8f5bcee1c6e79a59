"""Tells a run that has blown up from one that has had a bad batch."""

import math

from bert_engine.runtime.reports import Diverged, StepReport

# A loss is spiking beyond this multiple of the one that the run began with, plus this margin.
_FACTOR, _MARGIN = 1.5, 3.0
_FEWEST_STEPS, _MOST_STEPS = 5, 20  # in a row, before a run is given up: a tenth of it, within these
_REMEDY = (
    "The likely cause is too high a learning rate: lower engine.optimizer.lr (now {rate:g}) or warm up for longer, "
    "with another output"
)


class Health:
    """Losses that are not finite are the Engine's to count. `first_loss` is None until the first step has one."""

    def __init__(self, total_steps: int, peak_rate: float, chance_loss: float, first_loss: float | None) -> None:
        self._patience = min(max(total_steps // 10, _FEWEST_STEPS), _MOST_STEPS)
        self._remedy, self._floor = _REMEDY.format(rate=peak_rate), chance_loss
        self._latest: StepReport | None = None
        self._spiking_steps = 0
        self._spiking_validation: float | None = None
        self.first_loss = first_loss
        self.is_nonfinite = False  # the last loss is not finite; a gradient that overflows is only fp16's routine
        self.is_spiking = False
        self.failure: Diverged | None = None

    def add_step(self, report: StepReport) -> None:
        self._latest, self._spiking_validation, self.is_nonfinite = report, None, not math.isfinite(report.loss)
        if self.is_nonfinite:
            return
        if self.first_loss is None:
            self.first_loss = max(report.loss, self._floor)
        self.is_spiking = self._is_spike(report.loss)
        self._spiking_steps = self._spiking_steps + 1 if self.is_spiking else 0
        if self._spiking_steps >= self._patience and not self.failure:
            self.failure = Diverged(
                f"training stopped at step {report.step}: the loss has diverged. It began at {self.first_loss:.4g}, "
                f"has been far above that for {self._spiking_steps} steps, and is {report.loss:,.4g}. {self._remedy}"
            )

    def add_validation(self, step: int, loss: float, may_overfit: bool) -> None:
        """A model that overfits has a high validation loss and can still be the best by its metric."""
        if not math.isfinite(loss):
            self.is_nonfinite = True
        elif step == 0:
            self._floor = max(self._floor, loss)
        else:
            self.is_spiking = self._is_spike(loss) and (self.is_spiking or not may_overfit)
            self._spiking_validation = loss if self.is_spiking else None

    def check_end(self) -> None:
        if self.is_nonfinite and self._latest and self._latest.skipped:
            raise self._latest.diverged()
        if self.is_nonfinite:
            raise Diverged(f"the last step left a model whose validation loss is not finite. {self._remedy}")
        if self.failure:
            raise self.failure
        if self._spiking_validation is not None:
            raise Diverged(
                f"the loss has diverged: it began at {self.first_loss:.4g}, and the validation loss ends at "
                f"{self._spiking_validation:,.4g}. {self._remedy}"
            )

    def _is_spike(self, loss: float) -> bool:
        return self.first_loss is not None and loss > _FACTOR * self.first_loss + _MARGIN
