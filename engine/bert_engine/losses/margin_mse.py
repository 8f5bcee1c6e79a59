"""MarginMSE (Hofstätter et al., 2020): the first document must lead each other by as much as for the teacher."""

from torch import Tensor

from bert_engine.losses.lists import Targets, masked_mean


def margin_mse(scores: Tensor, targets: Targets) -> Tensor:
    errors = scores - targets.teacher.nan_to_num()
    return masked_mean((errors[:, :1] - errors[:, 1:]).square(), targets.real[:, 1:])
