"""Shares the optimizer's state and work out among processes, each of which updates a stretch of the weights.

The trained weights lie in flat buffers of one segment a process, so an all-gather in place hands the updates round.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.slots import Share, Slot, aligned
from bert_engine.support.torch_private import nvlink_counts

# torch 2.13 has renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

_MOST_STATE = 1 / 8  # of a GPU's memory, before it is worth any time to share it out
_FEWEST_MUON_ELEMENTS = 2**24  # Fewer take less time to orthogonalize than the collectives take to launch.


class FlatLayout(NamedTuple):
    offsets: list[int]  # of each tensor
    segment: int  # the elements of each process


def split_evenly(sizes: Sequence[int], processes: int) -> FlatLayout:
    """Lays the tensors end to end, so that one may reach over several segments."""
    *offsets, total = itertools.accumulate(map(aligned, sizes), initial=0)
    return FlatLayout(offsets, aligned(-(-total // processes)))


def deal_whole(sizes: Sequence[int], processes: int) -> FlatLayout:
    """Gives each tensor, from the largest down, to the process that has least so far."""
    loads, places = [(0, rank) for rank in range(processes)], {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, rank = places[index] = loads[0]
        heapq.heapreplace(loads, (load + aligned(sizes[index]), rank))
    segment = max(loads)[0]
    return FlatLayout([rank * segment + load for _, (load, rank) in sorted(places.items())], segment)


def sharding_pays(world: World, state_bytes: int, muon_elements: int) -> bool:
    """Decides `shard: auto`, alike in all processes.

    Handing the weights round takes about as long over NVLink as AdamW's whole update, and far longer over PCIe. So it
    saves time only under Muon, and is otherwise worth it only for the memory.
    """
    size, device = world.local_size, world.device
    is_large = has_fast_links = False
    if device.type == "cuda":
        is_large = state_bytes > _MOST_STATE * torch.cuda.get_device_properties(device).total_memory
    if size > 1 and muon_elements >= _FEWEST_MUON_ELEMENTS:
        with suppress(RuntimeError):
            has_fast_links = device.type == "cpu" or sum(map(bool, nvlink_counts(device))) >= size - 1
    votes = world.gather((is_large, has_fast_links))
    return size > 1 and (any(large for large, _ in votes) or all(fast for _, fast in votes))


class Sharding:
    """This process's place among those that share one copy of the optimizer's state."""

    def __init__(self, rank: int, size: int, group: Any) -> None:
        self.rank, self.size, self._group = rank, size, group
        self._buffers: list[Tensor] = []

    def distribute(self, slots: Sequence[Slot], whole: Collection[int], halved: Collection[int]) -> None:
        """Gives each trained slot its share. Only where a share changes does it need the other processes.

        `whole` has the ids of the parameters that must not be split. Those in `halved` become their half-precision
        copies, so that the fp32 weights are sharded too, and half as many bytes are handed round.
        """
        self._buffers, kinds = [], defaultdict(list)
        for slot in slots:
            key = id(slot.parameter)
            if slot.gradient is not None:
                form = slot.copy if key in halved and slot.copy is not None else slot.weight
                kinds[key in whole, form.dtype].append(slot)
            elif slot.share:
                self._move_moments(slot, None)
                slot.set_weight(slot.weight.clone())  # or it would keep its buffer alive
        for (keeps_whole, dtype), members in kinds.items():
            lay_out = deal_whole if keeps_whole else split_evenly
            self._place(members, lay_out([slot.weight.numel() for slot in members], self.size), dtype)

    def restore_weights(self, slots: Sequence[Slot]) -> None:
        """Makes the parameters that `distribute` has halved whole fp32 ones again."""
        for slot in slots:
            if slot.master is not None:
                slot.set_weight(self.whole(slot, slot.master))
                slot.master = None

    def whole(self, slot: Slot, share: Tensor) -> Tensor:
        """Returns a moment or the master weight of the slot in the parameter's shape. Every process calls it."""
        if slot.share is None:
            return share
        total = share.new_full(slot.weight.shape, -0.0)  # Adding that changes no bit.
        slot.own(total).copy_(share)
        dist.all_reduce(total, group=self._group)
        return total

    def add_up(self, sums: Tensor) -> None:
        """Sums over the processes in the order of their ranks, so that every group of them gets the same bits."""
        by_rank = sums.new_empty(self.size, *sums.shape)
        _all_gather(by_rank.view(-1), sums.flatten(), group=self._group)
        sums.copy_(by_rank.sum(0))

    def start_gathering_weights(self) -> list[Any]:
        """Returns the transfers to wait for."""
        segments = ((buffer, buffer.view(self.size, -1)[self.rank]) for buffer in self._buffers)
        return [_all_gather(buffer, own, group=self._group, async_op=True) for buffer, own in segments]

    def _place(self, slots: Sequence[Slot], layout: FlatLayout, dtype: torch.dtype) -> None:
        buffer = slots[0].weight.new_zeros(self.size * layout.segment, dtype=dtype)
        self._buffers.append(buffer)
        for slot, offset in zip(slots, layout.offsets, strict=True):
            size = slot.weight.numel()
            cuts = tuple(min(max(rank * layout.segment - offset, 0), size) for rank in range(self.size + 1))
            self._move_moments(slot, Share(cuts, self.rank))
            # With a storage of its own: safetensors refuses a view, and torch.save would write the whole buffer.
            slot.move_weight(from_dlpack(to_dlpack(buffer[offset : offset + size])))

    def _move_moments(self, slot: Slot, share: Share | None) -> None:
        if share != slot.share:
            moments = [None if moment is None else self.whole(slot, moment) for moment in (slot.mean, slot.variance)]
            slot.share = share
            slot.mean, slot.variance = (None if moment is None else slot.own(moment).clone() for moment in moments)
