"""What a step came to, read from the device without holding the device up."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bert_engine.support.errors import UserError


class Scalars(NamedTuple):
    """`OptimizerScalars` of csrc/kernels/optimizer.h, field for field."""

    step: float = 0
    schedule_factor: float = 0
    loss_scale: float = 1
    nominal_weight: float = 1
    steps_at_this_scale: float = 0
    skipped_steps: float = 0
    skipped_in_a_row: float = 0
    rate: float = 0
    loss: float = 0
    gradient_norm: float = 0
    skipped: float = 0
    gradient_factor: float = 0


class Diverged(UserError):
    """Training cannot go on: step after step is skipped."""


@dataclass(frozen=True)
class StepReport:
    step: int  # counted from 1
    loss: float  # the weighted mean over all micro-batches and processes; 0 if the weights add up to 0
    gradient_norm: float  # unscaled, before clipping
    rate: float
    loss_scale: float  # for the next step
    skipped: bool
    skipped_steps: int
    skipped_in_a_row: int  # for a loss or gradient that was not finite

    def diverged(self) -> Diverged:
        """Returns the error for a run that ends at this skipped step."""
        cause = f"the loss is {self.loss}"
        if math.isfinite(self.loss):
            cause = f"the gradient's norm is {self.gradient_norm}, at a loss scale of {self.loss_scale:g}"
        return Diverged(
            f"training stopped at step {self.step}, after {self.skipped_in_a_row} skipped steps in a row: {cause}. "
            "Lower optimizer.lr, warm up for longer, or use bf16 in place of fp16"
        )


class PendingReport:
    """A copy of the device's scalars that may still be on its way."""

    def __init__(self, scalars: Tensor) -> None:
        self._content: Tensor | StepReport = scalars.to("cpu", non_blocking=True, copy=True)
        self._arrival = torch.cuda.current_stream(scalars.device).record_event() if scalars.is_cuda else None

    def result(self) -> StepReport:
        """Waits for this step alone, not for those queued behind it."""
        if isinstance(self._content, Tensor):
            if self._arrival is not None:
                self._arrival.synchronize()
            scalars = Scalars(*self._content.tolist())
            self._content = StepReport(
                **{name: kind(getattr(scalars, name)) for name, kind in StepReport.__annotations__.items()}
            )
        return self._content
