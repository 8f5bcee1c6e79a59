"""In-batch negatives: each anchor must pick its positive from all the positives and negatives of the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bert_engine.data.batches import IGNORED
from bert_engine.ops.embedding import embedding_sum


def in_batch(unit: Tensor, anchors: Tensor, barred: Tensor, scale: float, rows: slice) -> Tensor:
    """Returns the part of the mean over all anchors that comes from those in `rows`.

    `unit` has a unit vector for each sequence. `anchors` index them, and may be padded with IGNORED. An anchor's
    positive is the sequence after it. `barred` is the result of `no_negatives`.
    """
    real = anchors != IGNORED
    scores = (scale * embedding_sum([unit], [anchors.clamp(min=0)[rows]])) @ unit.T
    targets = torch.where(real, anchors + 1, IGNORED)[rows]
    return F.cross_entropy(scores.masked_fill(barred, -torch.inf), targets, reduction="sum") / real.sum()


def no_negatives(anchors: Tensor, texts: Tensor, rows: slice) -> Tensor:
    """Returns [rows, sequences]: what does not compete with an anchor's positive.

    That is filler, the anchors, the anchor's own text, and any text that some pair gives to the anchor's text.
    `texts` has a number for each sequence, equal for equal texts, and IGNORED for filler.
    """
    anchors = anchors.clamp(min=0)
    asked = texts[anchors]
    pairs = ((asked << 32) + texts[anchors + 1]).sort().values
    candidates = (asked[rows, None] << 32) + texts
    paired = pairs[torch.searchsorted(pairs, candidates).clamp_(max=len(pairs) - 1)] == candidates
    never = (texts == IGNORED).index_fill_(0, anchors, True)
    positive = anchors[rows, None] + 1 == torch.arange(len(texts), device=texts.device)
    return (paired | never | (asked[rows, None] == texts)) & ~positive
