"""A micro-batch as a model takes it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

IGNORED = -100


class Shape(NamedTuple):
    """The caps of a micro-batch, which follow from its number of rows alone."""

    tokens: int
    pieces: int
    masked: int
    next_sentence: bool
    hidden_pieces: int = 0  # empty ones that attention is not shown

    def sections(self) -> dict[str, slice]:
        """Each tensor's part of one int64 buffer, on a 16-byte boundary."""
        sizes = dict.fromkeys(("input_ids", "position_ids", "token_type_ids"), self.tokens)
        sizes |= dict.fromkeys(("masked_positions", "labels"), self.masked)
        if self.next_sentence:
            sizes |= dict.fromkeys(("piece_starts", "next_sentence_labels"), self.pieces)
        sizes["cu_seqlens"] = self.pieces // 2 + 1  # Two int32 in each.
        sections, start = {}, 0
        for name, size in sizes.items():
            sections[name] = slice(start, start + size)
            start += size + size % 2
        return sections


@dataclass(eq=False)
class Batch:
    """Packed rows. All tensors are views of `buffer`, so that a batch reaches a device in one copy."""

    buffer: torch.Tensor
    shape: Shape
    max_seqlen: int
    real_tokens: int  # All but the filler.
    masked_tokens: int  # The labels that count.
    pairs: int  # The next-sentence labels that count.

    @cached_property
    def input_ids(self) -> torch.Tensor:
        """[tokens]"""
        return self._section("input_ids")

    @cached_property
    def position_ids(self) -> torch.Tensor:
        """[tokens], from 0 in each piece."""
        return self._section("position_ids")

    @cached_property
    def token_type_ids(self) -> torch.Tensor:
        """[tokens]"""
        return self._section("token_type_ids")

    @cached_property
    def cu_seqlens(self) -> torch.Tensor:
        """[pieces + 1], int32. The empty pieces come last."""
        return self._section("cu_seqlens").view(torch.int32)[: self.shape.pieces - self.shape.hidden_pieces + 1]

    @cached_property
    def masked_positions(self) -> torch.Tensor:
        """[masked], ascending, then padded with 0."""
        return self._section("masked_positions")

    @cached_property
    def labels(self) -> torch.Tensor:
        """[masked], padded with IGNORED."""
        return self._section("labels")

    @cached_property
    def piece_starts(self) -> torch.Tensor | None:
        """[pieces], the position of each pair's cls, padded with 0."""
        return self._section("piece_starts") if self.shape.next_sentence else None

    @cached_property
    def next_sentence_labels(self) -> torch.Tensor | None:
        """[pieces]: 0 where B follows A and 1 where it is random, padded with IGNORED."""
        return self._section("next_sentence_labels") if self.shape.next_sentence else None

    def with_few_empty_pieces(self) -> "Batch":
        """At most as many as there are others, so that a run has few shapes."""
        filled = int(self.cu_seqlens.diff().count_nonzero())
        spare = self.shape.pieces - (1 << (filled - 1).bit_length())
        return replace(self, shape=self.shape._replace(hidden_pieces=max(spare, 0)))

    def to(self, device: torch.device | str) -> "Batch":
        """From pinned memory to a GPU, this does not wait."""
        return replace(self, buffer=self.buffer.to(device, non_blocking=self.buffer.is_cpu))

    def clone(self) -> "Batch":
        return replace(self, buffer=self.buffer.clone())

    def pin_memory(self) -> "Batch":
        pinned = torch.empty_like(self.buffer, pin_memory=True)
        pinned.numpy()[:] = self.buffer.numpy()  # torch's own copy would wake its whole thread pool.
        return replace(self, buffer=pinned)

    def copy_(self, other: "Batch") -> "Batch":
        """Takes over another batch's content at the same addresses, as a CUDA graph needs."""
        if other.shape != self.shape:
            raise ValueError(f"a batch of {self.shape} cannot take one of {other.shape}")
        self.buffer.copy_(other.buffer, non_blocking=not self.buffer.is_cpu)
        self.real_tokens, self.masked_tokens, self.pairs = other.real_tokens, other.masked_tokens, other.pairs
        return self

    def _section(self, name: str) -> torch.Tensor:
        return self.buffer[self.shape.sections()[name]]
