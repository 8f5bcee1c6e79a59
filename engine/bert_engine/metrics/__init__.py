"""Scores of predictions, one file for each kind."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Scores(NamedTuple):
    metrics: dict[str, float]
    details: Sequence[str] = ()  # lines for a report
    tuned: Mapping[str, Any] = {}  # keys that were chosen for these scores, and that the model keeps
    outputs: Any = None  # the tensor on the host that they come from, where the task can `analyse` it


def merit(metric: str, value: float | None) -> float:
    """Returns a number that is higher for a better `value`, and lowest where there is none."""
    if value is None or math.isnan(value):
        return -math.inf
    return -value if metric.endswith(("loss", "mse")) else value
