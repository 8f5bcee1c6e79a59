"""The squared error, for each pair of a query and a document alone."""

import torch
from torch import Tensor

from bert_engine.losses.lists import Targets, masked_mean


def mse(scores: Tensor, targets: Targets) -> Tensor:
    """The target is the teacher's score, or else the label."""
    target = torch.where(targets.teacher.isnan(), targets.labels, targets.teacher).nan_to_num()
    return masked_mean((scores - target).square(), targets.real)
