"""Keeps the processes' copies of a module equal: all of it at the start, and its buffers after each step."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.slots import Slot, bits_of
from bert_engine.support.errors import UserError

_BATCH_BYTES = 2**26


def broadcast_module(module: nn.Module, trained: Sequence[Slot], world: World) -> None:
    """Gives every process the first one's parameters and buffers, once all are known to train the same ones."""
    by_rank = world.gather([f"{slot.name} {list(slot.weight.shape)}" for slot in trained])
    for rank, theirs in enumerate(by_rank):
        for first, other in itertools.zip_longest(by_rank[0], theirs, fillvalue="nothing more"):
            if first != other:
                raise UserError(
                    f"all processes must train the same parameters; process 0 has {first} where {rank} has {other}"
                )
    batch, size = list[Tensor](), 0
    for tensor in (*module.parameters(), *module.buffers()):
        if batch and size + tensor.nbytes > _BATCH_BYTES:
            _broadcast(batch, world)
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    _broadcast(batch, world)


def saved_buffers(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns the owner and name of each buffer in the state dict. The others may be caches of any size."""
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    named = ((owner, *pair) for owner in module.modules() for pair in owner.named_buffers(recurse=False))
    return [(owner, name) for owner, name, buffer in named if id(buffer) in saved]


def broadcast_buffers(places: Sequence[tuple[nn.Module, str]], world: World) -> None:
    """Gives every process the first one's values. It goes by name, since a module may replace a buffer."""
    _broadcast([getattr(owner, name) for owner, name in places], world)


def check_weights_agree(slots: Sequence[Slot], world: World) -> None:
    """Compares a checksum of each weight, taken on its device."""
    if world.size == 1:
        return
    by_rank = world.gather(torch.stack([bits_of(slot.weight).sum() for slot in slots]).tolist())
    for rank, theirs in enumerate(by_rank):
        for slot, first, other in zip(slots, by_rank[0], theirs, strict=True):
            if first != other:
                raise UserError(
                    f"{slot.name} differs between processes 0 and {rank}, so no checkpoint was saved. "
                    "Either one of them edited it, or a device is faulty; resume from the last checkpoint"
                )


def _broadcast(tensors: Sequence[Tensor], world: World) -> None:
    """Sends tensors of any types in one collective, as bytes. The widest go first, which aligns each."""
    tensors = sorted((tensor.data for tensor in tensors), key=Tensor.element_size, reverse=True)
    pieces = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
    if not pieces:
        return
    with world.waiting():
        dist.broadcast(joined := torch.cat(pieces), src=0)
    if not world.is_main:
        for tensor, piece in zip(filter(Tensor.numel, tensors), joined.split(list(map(len, pieces))), strict=True):
            tensor.copy_(piece.view(tensor.dtype).view(tensor.shape))
