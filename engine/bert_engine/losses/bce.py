"""Binary cross entropy, for each pair of a query and a document alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bert_engine.losses.lists import Targets, masked_mean


def bce(scores: Tensor, targets: Targets) -> Tensor:
    """The target is the label, or the sigmoid of the teacher's score, or the mean of the two."""
    target = torch.stack([targets.labels, targets.teacher.sigmoid()]).nanmean(0).nan_to_num()
    return masked_mean(F.binary_cross_entropy_with_logits(scores, target, reduction="none"), targets.real)
