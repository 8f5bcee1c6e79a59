"""Packs examples on the host into one buffer, of one of a few sizes, so that a few CUDA graphs serve a whole run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.data.examples.examples import Examples, offsets_of, runs
from bert_engine.layer.packing import trust

IGNORED = -100
_TILE = 128  # tokens: a GEMM takes as long for fewer rows
_SIZES_AN_OCTAVE = 8


class Shape(NamedTuple):
    """All that a CUDA graph bakes in."""

    examples: int
    sequences: int
    tokens: int
    longest: int


def round_up(tokens: int) -> int:
    """By less than a tile, or less than an eighth."""
    step = max(_TILE, (1 << tokens.bit_length()) // (2 * _SIZES_AN_OCTAVE))
    return -(-tokens // step) * step


def exact_shape(examples: Examples) -> Shape:
    lengths = examples["lengths"].values
    return Shape(examples.count, len(lengths), examples.tokens, int(lengths.max()))


class Sizes:
    """The shapes for micro-batches of up to `most` of these examples. They differ in their tokens alone."""

    def __init__(self, examples: Examples, most: int, limit: int) -> None:
        self._examples, self._sequences = most, most * int(examples["lengths"].lengths.max())
        self._longest = min(round_up(exact_shape(examples).longest), limit)

    def __call__(self, examples: Examples) -> Shape:
        tokens = round_up(examples.tokens)
        fillers = -(-max(_TILE, tokens // _SIZES_AN_OCTAVE) // self._longest)
        return Shape(self._examples, self._sequences + fillers, tokens, self._longest)


class Section(NamedTuple):
    """A task's own tensor in a batch: `values`, and then `fill` up to `rows`."""

    values: np.ndarray
    rows: int
    fill: float = IGNORED


class _Place(NamedTuple):
    start: int  # in bytes
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Packed:
    """Named tensors that are views of one buffer, so that a batch reaches a device in one copy."""

    buffer: Tensor
    shape: Shape
    places: Mapping[str, _Place]
    real_tokens: int  # all but the filler
    share: float = 1  # of its step's loss

    @property
    def max_seqlen(self) -> int:
        return self.shape.longest

    def __getitem__(self, name: str) -> Tensor:
        start, stop, dtype, shape = self.places[name]
        return self.buffer[start:stop].view(dtype).view(shape)

    def through(self, model: nn.Module) -> Tensor:
        return model(
            self["input_ids"],
            position_ids=self["position_ids"],
            token_type_ids=self["token_type_ids"],
            cu_seqlens=trust(self["cu_seqlens"]),
            max_seqlen=self.max_seqlen,
        )

    def to(self, device: torch.device | str) -> "Packed":
        return replace(self, buffer=self.buffer.to(device, non_blocking=self.buffer.is_cpu))

    def clone(self) -> "Packed":
        return replace(self, buffer=self.buffer.clone())

    def pin_memory(self) -> "Packed":
        return replace(self, buffer=self.buffer.pin_memory())

    def copy_(self, other: "Packed") -> "Packed":
        self.buffer.copy_(other.buffer, non_blocking=not self.buffer.is_cpu)
        return self


def pack(examples: Examples, shape: Shape, own: Mapping[str, Section], pad: int) -> Packed:
    """The tokens that `shape` has to spare go to filler sequences, which follow the real ones."""
    real = examples["lengths"].values
    spare = shape.tokens - examples.tokens - shape.longest * np.arange(shape.sequences - len(real))
    lengths = np.concatenate([real, spare.clip(0, shape.longest)])
    sections = {
        "input_ids": Section(examples["ids"].values.astype(np.int64), shape.tokens, pad),
        "token_type_ids": Section(examples["types"].values.astype(np.int64), shape.tokens, 0),
        "position_ids": Section(runs(0, lengths), shape.tokens),
        "cu_seqlens": Section(offsets_of(lengths).astype(np.int32), shape.sequences + 1),
        **own,
    }
    places, size = {}, 0
    for name, (values, rows, _) in sections.items():
        dimensions = (rows, *values.shape[1:])
        stop = size + values.itemsize * math.prod(dimensions)
        places[name] = _Place(size, stop, getattr(torch, values.dtype.name), dimensions)
        size = -(-stop // 16) * 16
    buffer = torch.empty(size, dtype=torch.uint8)
    memory = buffer.numpy()
    for (values, _, fill), place in zip(sections.values(), places.values(), strict=True):
        target = memory[place.start : place.stop].view(values.dtype).reshape(place.shape)
        target[: len(values)], target[len(values) :] = values, fill
    return Packed(buffer, shape, places, examples.tokens)
