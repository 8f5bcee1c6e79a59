"""A learned bias on the attention scores, by the distance from query to key. Only a dense batch takes one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bert_engine.models.pooling import rows_of, sequence_of_tokens

BUCKETS = 32  # half of them for each direction
_EXACT, _FARTHEST = 8, 128  # below the first each distance has a bucket; from the second on, all share one


class DenseLayout(NamedTuple):
    """Packed tokens laid out as [rows, width], with shapes that follow from theirs alone."""

    places: Tensor  # [tokens]: where each lies in the flattened rows
    sequences: Tensor  # [rows, width]: whose each place is; -1 for none

    @classmethod
    def of(cls, cu_seqlens: Tensor, tokens: int, longest: int) -> "DenseLayout":
        owner = sequence_of_tokens(cu_seqlens, tokens)
        start, index = cu_seqlens[owner].long(), torch.arange(tokens, device=owner.device)
        count, spans = len(cu_seqlens) - 1, math.ceil(tokens / longest)
        if count <= 3 * spans:
            shape, places = (count, longest), owner * longest + index - start
        else:  # Short sequences share: those that start within `longest` tokens end within twice as many.
            shape, places = (spans, 2 * longest), index + start // longest * longest
        sequences = owner.new_full((shape[0] * shape[1],), -1).index_copy_(0, places, owner)
        return cls(places, sequences.view(shape))

    def spread(self, x: Tensor) -> Tensor:
        rows = x.new_zeros(self.sequences.numel(), x.shape[1]).index_copy(0, self.places, x)
        return rows.unflatten(0, self.sequences.shape)

    def gather(self, x: Tensor) -> Tensor:
        return rows_of(x.flatten(0, 1), self.places)

    def score_bias(self, table: Tensor) -> Tensor:
        """[rows, heads, width, width], from a `table` of [buckets, heads]. It also keeps the sequences apart."""
        width = self.sequences.shape[1]
        bias = rows_of(table, _buckets(width, table.device).flatten()).T.reshape(1, -1, width, width).contiguous()
        return torch.where(self.sequences[:, None, :, None] == self.sequences[:, None, None], bias, -math.inf)


def _buckets(width: int, device: torch.device) -> Tensor:
    column, half = torch.arange(width, device=device), BUCKETS // 2
    ahead = column - column[:, None]
    distance = ahead.abs()
    octaves = (distance.clamp(min=_EXACT) / _EXACT).log() / math.log(_FARTHEST / _EXACT)
    far = (_EXACT + (octaves * (half - _EXACT)).long()).clamp(max=half - 1)
    return torch.where(distance < _EXACT, distance, far) + half * (ahead > 0)
