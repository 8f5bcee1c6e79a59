"""What the losses over lists of documents share. Each takes scores of [queries, documents] and their `Targets`.

They run in CUDA graphs, so they mask what does not count, and never select it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LOWEST = -1e30  # in place of minus infinity, whose products with 0 are not 0


class Targets(NamedTuple):
    """Each has the shape of the scores."""

    real: Tensor  # False where a shorter list, or a batch, is filled up
    labels: Tensor  # how relevant each document is; NaN where the data does not say
    teacher: Tensor  # a teacher's logits; likewise


Loss = Callable[[Tensor, Targets], Tensor]


def masked_mean(values: Tensor, counts: Tensor) -> Tensor:
    return torch.where(counts, values, 0).sum() / counts.sum().clamp(min=1)


def log_chances(scores: Tensor, real: Tensor) -> Tensor:
    """Returns the log softmax over each list, with 0 where it is filled up."""
    return scores.masked_fill(~real, LOWEST).log_softmax(1).masked_fill(~real, 0)


def teacher_chances(targets: Targets) -> Tensor:
    """Returns the softmax of the teacher's scores, with zeros for a list that has none."""
    known = targets.real & ~targets.teacher.isnan()
    return targets.teacher.masked_fill(~known, LOWEST).softmax(1) * known
