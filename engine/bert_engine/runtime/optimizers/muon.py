"""Muon, as torch's with `match_rms_adamw`. The matrices of one shape are orthogonalized together."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bert_engine.native import extension
from bert_engine.native.target import HOPPER, architecture_of
from bert_engine.runtime.optimizers.rule import Rule, Treatment, table_row
from bert_engine.runtime.slots import Slot, split_blocks

_ITERATIONS = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ADAMW_RMS = 0.2  # of a typical AdamW direction
_MOST_ELEMENTS = 2**26  # in one batch: enough to fill a GPU, and its scratch stays at 512 MB
_STREAMS = 3  # On Hopper, one batch's product takes the multiprocessors that the end of another's leaves idle.


class Muon(Rule):
    keeps_variance = False
    needs_whole_matrices = True

    def __init__(self, members: Sequence[tuple[Slot, Treatment]]) -> None:
        super().__init__(members)
        # The matrices of other processes are empty here.
        counts = Counter(
            block.shape for slot, how in members for block in split_blocks(slot.own(slot.weight), how.blocks)
        )
        device = members[0][0].weight.device
        self._directions = {
            shape: torch.zeros(count, *shape, dtype=torch.bfloat16, device=device) for shape, count in counts.items()
        }
        # A CPU gains nothing from a batch that its caches do not hold.
        most = _MOST_ELEMENTS if device.type == "cuda" else _MOST_ELEMENTS // 64
        batches = [
            batch
            for stack in self._directions.values()
            if stack.numel()
            for batch in stack.chunk(min(len(stack), math.ceil(stack.numel() / most)))
        ]
        self._waves = _waves(batches, _STREAMS if device.type == "cuda" and architecture_of(device) == HOPPER else 1)

    def rows(self) -> Iterator[Any]:
        """One for each matrix."""
        places = {stack.shape[1:]: iter(stack) for stack in self._directions.values()}
        for slot, treatment in self._members:
            assert slot.gradient is not None and slot.mean is not None
            blocks = zip(
                *(split_blocks(x, treatment.blocks) for x in (slot.own(slot.gradient), slot.mean)), strict=True
            )
            for block, (gradient, mean) in enumerate(blocks):
                yield table_row(
                    treatment,
                    direction=next(places[gradient.shape]),
                    direction_gain=_ADAMW_RMS * math.sqrt(max(gradient.shape)),
                    updates=None if block else slot.updates,
                    gradient=gradient,
                    mean=mean,
                    **slot.updated_weights(block, treatment.blocks),
                )

    def apply(self, kernels: Any) -> None:
        """A direction that the step does not update is orthogonalized all the same, and never read."""
        kernels.apply_MuonMomentum()
        kernels.apply_MuonNormalize()
        for wave in self._waves:
            # The scratch comes from the caller's stream: torch would keep a side stream's for that stream alone.
            extension().side_by_side(wave[0].device, [partial(_orthogonalize, one, *_scratch(one)) for one in wave])
        kernels.apply_MuonWeights()


def _waves(batches: Sequence[Tensor], streams: int) -> list[list[Tensor]]:
    """Groups the batches that run side by side. Together they take at most the scratch of two full ones."""
    waves: list[list[Tensor]] = []
    for batch in batches:
        if waves and len(waves[-1]) < streams and sum(map(torch.numel, [*waves[-1], batch])) <= 2 * _MOST_ELEMENTS:
            waves[-1].append(batch)
        else:
            waves.append([batch])
    return waves


def _scratch(stack: Tensor) -> list[Tensor]:
    count, side = len(stack), min(stack.shape[1:])
    return [stack.new_empty(shape) for shape in [(count, side, side)] * 2 + [stack.shape] * 2]


def _orthogonalize(stack: Tensor, gram: Tensor, polynomial: Tensor, *spares: Tensor) -> None:
    """Newton-Schulz in place. A tall matrix is multiplied from the right, which saves transposing it."""
    product, symmetric_product = extension().batched_product, extension().symmetric_product
    tall, x = stack.shape[1] > stack.shape[2], stack
    for iteration in range(_ITERATIONS):
        into = stack if iteration == _ITERATIONS - 1 else spares[iteration % 2]
        symmetric_product(gram, x.mT if tall else x, gram, alpha=1, beta=0)
        symmetric_product(polynomial, gram, gram, alpha=_QUINTIC, beta=_CUBIC)
        product(into, *((x, polynomial) if tall else (polynomial, x)), x, alpha=1, beta=_LINEAR)
        x = into
