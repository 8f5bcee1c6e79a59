"""The contrastive loss of a batch, in which each anchor must pick its positive from all positives and negatives."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bert_engine.data.batches import IGNORED
from bert_engine.ops.embedding import embedding_sum

_ANCHORS_AT_ONCE = 1024  # Scores take memory for anchors x sequences.


@dataclass(frozen=True)
class ContrastiveLoss:
    """A batch is `embeddings` and `texts`, with a row for each sequence, and `anchors`, which index them.

    An anchor's positive is the sequence after it. `texts` are numbers that are equal for equal texts. Both `texts` and
    `anchors` may be padded with IGNORED.
    """

    scale: float
    sizes: Sequence[int] = ()  # Matryoshka's: each adds the loss of that many leading dimensions

    def __call__(self, embeddings: Tensor, anchors: Tensor, texts: Tensor, rows: slice = slice(None)) -> Tensor:
        """The mean over all anchors, or the part of it that comes from those in `rows`."""
        with torch.autocast(embeddings.device.type, enabled=False):
            real, places = anchors != IGNORED, anchors.clamp(min=0)
            barred = no_negatives(places, texts, rows)
            targets = torch.where(real, anchors + 1, IGNORED)[rows]
            losses = []
            for size in dict.fromkeys((embeddings.shape[1], *self.sizes)):
                unit = F.normalize(embeddings[:, :size].float(), dim=1)
                scores = (self.scale * embedding_sum([unit], [places[rows]])) @ unit.T
                losses.append(F.cross_entropy(scores.masked_fill(barred, -torch.inf), targets, reduction="sum"))
            return sum(losses[1:], losses[0]) / real.sum()

    def with_gradient(self, embeddings: Tensor, anchors: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and its gradient by `embeddings`, in memory that grows only linearly with the batch."""
        leaf = embeddings.detach().float().requires_grad_()
        loss = leaf.new_zeros(())
        for start in range(0, len(anchors), _ANCHORS_AT_ONCE):
            with torch.enable_grad():
                part = self(leaf, anchors, texts, slice(start, start + _ANCHORS_AT_ONCE))
                part.backward()
            loss += part.detach()
        assert leaf.grad is not None
        return loss, leaf.grad


def no_negatives(anchors: Tensor, texts: Tensor, rows: slice) -> Tensor:
    """[rows, sequences]: what does not compete with an anchor's positive.

    That is filler, the anchors, the anchor's own text, and any text that some pair gives to the anchor's text.
    """
    asked = texts[anchors]
    pairs = ((asked << 32) + texts[anchors + 1]).sort().values
    candidates = (asked[rows, None] << 32) + texts
    paired = pairs[torch.searchsorted(pairs, candidates).clamp_(max=len(pairs) - 1)] == candidates
    never = (texts == IGNORED).index_fill_(0, anchors, True)
    positive = anchors[rows, None] + 1 == torch.arange(len(texts), device=texts.device)
    return (paired | never | (asked[rows, None] == texts)) & ~positive
