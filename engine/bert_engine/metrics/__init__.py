"""Scores of predictions, one file for each kind."""

from collections.abc import Sequence
from typing import NamedTuple


class Scores(NamedTuple):
    metrics: dict[str, float]
    details: Sequence[str] = ()  # lines for a report
