"""A micro-batch as a model takes it: named tensors that are views of one buffer, which reaches a device in one copy."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.layer.packing import trust

IGNORED = -100  # in place of a label
_ALIGNMENT = 16  # bytes


class BatchShape(NamedTuple):
    """All that a CUDA graph bakes in."""

    examples: int
    sequences: int
    tokens: int
    longest: int


class Padded(NamedTuple):
    """One tensor of a batch: `values`, and then `fill` up to `rows`."""

    values: np.ndarray
    rows: int
    fill: float = IGNORED


class _Place(NamedTuple):
    start: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]


@functools.cache  # `dtype.name` takes microseconds
def _torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """Each has `input_ids`, `position_ids`, `token_type_ids` and `cu_seqlens`. The other tensors are its task's."""

    buffer: Tensor
    shape: BatchShape
    places: Mapping[str, _Place]
    real_tokens: int  # all but the filler
    share: float = 1  # of its step's loss

    @classmethod
    def of(cls, tensors: Mapping[str, Padded], shape: BatchShape, real_tokens: int) -> "PackedBatch":
        places, size = {}, 0
        for name, (values, rows, _) in tensors.items():
            places[name] = _Place(size, _torch_type(values.dtype), (rows, *values.shape[1:]))
            size += -(-values.itemsize * math.prod(places[name].shape) // _ALIGNMENT) * _ALIGNMENT
        memory = np.zeros(size, np.uint8)
        for (values, _, fill), place in zip(tensors.values(), places.values(), strict=True):
            target: np.ndarray = np.ndarray(place.shape, values.dtype, memory, place.start)
            target[: len(values)], target[len(values) :] = values, fill
        return cls(torch.from_numpy(memory), shape, places, real_tokens)

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def __getitem__(self, name: str) -> Tensor:
        start, dtype, shape = self.places[name]
        return self.buffer[start : start + dtype.itemsize * math.prod(shape)].view(dtype).view(shape)

    def labelled(self, name: str = "labels") -> int:
        """Counts the labels under `name` that are not padding, in a batch on the host."""
        return int(np.count_nonzero(self[name].numpy() != IGNORED))

    def through(self, model: nn.Module, *names: str, **others: Tensor) -> Any:
        """Calls `model` on the tokens, with the tensors of `names` as further arguments."""
        inputs = {name: self[name] for name in ("input_ids", "position_ids", "token_type_ids", *names)}
        return model(**inputs, **others, cu_seqlens=trust(self["cu_seqlens"]), max_seqlen=self.shape.longest)

    def to(self, device: torch.device | str) -> "PackedBatch":
        """From pinned memory to a GPU, this does not wait."""
        return replace(self, buffer=self.buffer.to(device, non_blocking=self.buffer.is_cpu))

    def clone(self) -> "PackedBatch":
        return replace(self, buffer=self.buffer.clone())

    def pin_memory(self) -> "PackedBatch":
        pinned = torch.empty_like(self.buffer, pin_memory=True)
        pinned.numpy()[:] = self.buffer.numpy()  # torch's own copy would wake its whole thread pool.
        return replace(self, buffer=pinned)

    def copy_(self, other: "PackedBatch") -> "PackedBatch":
        """Takes over another batch's tensors at the same addresses, as a CUDA graph needs."""
        if other.shape != self.shape:
            raise ValueError(f"a batch of {self.shape} cannot take one of {other.shape}")
        self.buffer.copy_(other.buffer, non_blocking=not self.buffer.is_cpu)
        return self
