"""The contrastive loss (Hadsell et al., 2006): matches are drawn together, and others pushed beyond a margin."""

from torch import Tensor

from bert_engine.losses.lists import Targets, masked_mean

_MARGIN = 0.5  # of the cosine distance


def contrastive(cosines: Tensor, targets: Targets) -> Tensor:
    distances, matches = 1 - cosines, targets.labels.nan_to_num()
    losses = matches * distances.square() + (1 - matches) * (_MARGIN - distances).relu().square()
    return masked_mean(losses, targets.real) / 2
