"""The FP8 copies of the fused layers' matrices, which the optimizer writes and the layers read."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from bert_engine.native import extension
from bert_engine.ops.amp import Fp8Copy
from bert_engine.runtime.preparation import fused_layers
from bert_engine.runtime.slots import Slot


def allocate(module: nn.Module, slots: Sequence[Slot]) -> None:
    """One for each product, so Q, K and V share theirs. A parameter that is tied into two lies in the first alone."""
    free = {id(slot.parameter): slot for slot in slots if _can_be_rounded(slot)}
    for layer in fused_layers(module):
        for pieces in layer._matrices():
            ids = tuple(map(id, pieces))
            if len(free.keys() & ids) < len(ids) or len({piece.shape[1:] for piece in pieces}) > 1:
                continue
            rows, columns = [len(piece) for piece in pieces], pieces[0].shape[1]
            stacked = pieces[0].new_empty(sum(rows), columns, dtype=torch.uint8)
            copy = Fp8Copy(stacked, stacked.new_zeros(4, dtype=torch.float32), ids, rows)
            for key in ids:
                slot = free.pop(key)
                slot.fp8 = copy
                if slot.copy is None and slot.weight.dtype == torch.float32:
                    slot.copy = torch.empty_like(slot.weight, dtype=torch.bfloat16)


def _can_be_rounded(slot: Slot) -> bool:
    weight = slot.weight
    is_readable = weight.dtype == torch.float32 or weight.data_ptr() % 16 == 0
    return is_readable and weight.dim() == 2 and math.gcd(*weight.shape) % extension().FP8_MULTIPLE == 0
