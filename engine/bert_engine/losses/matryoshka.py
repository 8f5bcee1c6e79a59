"""Matryoshka embeddings (Kusupati et al., 2022), whose leading dimensions serve as shorter embeddings."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor


def matryoshka(loss: Callable[[Tensor], Tensor], embeddings: Tensor, sizes: Sequence[int]) -> Tensor:
    """Sums any `loss` of unit vectors over the whole embeddings and over each size."""
    widths = dict.fromkeys((embeddings.shape[1], *sizes))
    first, *others = (loss(F.normalize(embeddings[:, :width].float(), dim=1)) for width in widths)
    return sum(others, first)
