"""Cross entropy over each list, as in ListNet (Cao et al., 2007)."""

from torch import Tensor

from bert_engine.losses.lists import Targets, log_chances, masked_mean, teacher_chances


def listwise(scores: Tensor, targets: Targets) -> Tensor:
    """The target is each label's share of its list's, or the teacher's softmax, or the mean of the two."""
    labels = targets.labels.nan_to_num().clamp(min=0) * targets.real
    both = labels / labels.sum(1, keepdim=True).clamp(min=1e-9) + teacher_chances(targets)
    target = both / both.sum(1, keepdim=True).clamp(min=1e-9)
    return masked_mean(-(target * log_chances(scores, targets.real)).sum(1), targets.real.any(1))
