"""CoSENT (Su, 2022): of any two pairs in the batch, the one with the higher label must have the higher score."""

import torch.nn.functional as F
from torch import Tensor

from bert_engine.losses.lists import LOWEST, Targets


def cosent(scores: Tensor, targets: Targets) -> Tensor:
    scores, labels, real = scores.flatten(), targets.labels.flatten(), targets.real.flatten()
    is_lower = (labels[:, None] < labels) & real[:, None] & real
    differences = (scores[:, None] - scores).masked_fill(~is_lower, LOWEST)
    return F.pad(differences.logsumexp(1), (1, 0)).logsumexp(0)
