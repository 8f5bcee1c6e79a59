"""What the Engine keeps for one parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from bert_engine.ops.amp import NO_GRADIENT, Fp8Copy, ParameterBuffers
from bert_engine.runtime.gradient import Gradient


def aligned(elements: int) -> int:
    """Returns the room that a tensor takes in a flat buffer, so that the next starts where kernels read fastest."""
    return -(-elements // 64) * 64


def bits_of(weight: Tensor) -> Tensor:
    return weight.view(torch.int32 if weight.element_size() == 4 else torch.int16)


def split_blocks(matrix: Tensor, blocks: Sequence[int]) -> Sequence[Tensor]:
    """Splits the rows in the proportions of `blocks`. Another process's matrix is empty, and so are its blocks."""
    return matrix.split([len(matrix) * rows // sum(blocks) for rows in blocks]) if len(blocks) > 1 else [matrix]


class Share(NamedTuple):
    """Process `rank` of those that shard the optimizer updates the elements from `cuts[rank]` to `cuts[rank + 1]`."""

    cuts: tuple[int, ...]
    rank: int


@dataclass
class Slot:
    name: str
    parameter: nn.Parameter
    weight: Tensor  # the parameter's memory when the slot was made
    updates: Tensor  # how often it was updated
    copy: Tensor | None = None  # in half precision
    fp8: Fp8Copy | None = None  # rounded from that copy, or from a frozen weight that is in half precision itself
    gradient: Tensor | None = None  # None while frozen
    mean: Tensor | None = None  # the moments: None until it is first trained
    variance: Tensor | None = None
    share: Share | None = None  # what the moments cover, where the optimizer is sharded
    master: Tensor | None = None  # that share of the weight in fp32, where the parameter itself is in half precision

    def inherit(self, earlier: "Slot") -> None:
        self.updates.copy_(earlier.updates)
        self.copy, self.gradient = earlier.copy, earlier.gradient
        self.mean, self.variance, self.share = earlier.mean, earlier.variance, earlier.share

    def own(self, whole: Tensor) -> Tensor:
        """Returns this process's share of a contiguous tensor of the parameter's shape. A true part of it is flat."""
        start, stop = self.share.cuts[self.share.rank :][:2] if self.share else (0, whole.numel())
        return whole if stop - start == whole.numel() else whole.view(-1)[start:stop]

    def move_weight(self, place: Tensor) -> None:
        """A `place` in half precision serves as the copy too, and this process keeps only its share in fp32."""
        if place.dtype != self.weight.dtype:
            self.master, self.copy = self.own(self.weight).clone(), None
        self.set_weight(place.view_as(self.weight).copy_(self.weight))

    def set_weight(self, weight: Tensor) -> None:
        self.parameter.data = weight
        cast(Any, self.parameter).grad_dtype = torch.float32
        self.weight = self.parameter.detach()

    def move_gradient(self, place: Tensor) -> None:
        moved = place.view_as(self.weight).copy_(cast(Tensor, self.gradient))
        self.gradient = self.parameter.grad = moved.as_subclass(Gradient)

    def has_copies(self) -> bool:
        return self.copy is not None or self.fp8 is not None

    def has_gathered(self) -> bool:
        """Whether a backward has reached it since the last update. This waits for the device."""
        return self.gradient is not None and bool((self.gradient.ne(0) | ~self.gradient.signbit()).any())

    def allocate(self, half_type: torch.dtype | None, trains: bool) -> None:
        if half_type is None or self.weight.dtype != torch.float32:
            self.copy = None
        elif self.copy is None:
            self.copy = torch.empty_like(self.weight, dtype=half_type)
        if not trains:
            self.gradient = None
            if self.mean is not None and not self.updates:
                self.mean = self.variance = None
        elif self.gradient is None:
            self.gradient = torch.full_like(self.weight, NO_GRADIENT).as_subclass(Gradient)
        self.parameter.grad = self.gradient

    def allocate_moments(self, with_variance: bool) -> None:
        """Those of another kind of rule are of no use, so it then starts afresh."""
        if self.mean is None or with_variance != (self.variance is not None):
            self.mean = torch.zeros_like(self.own(self.weight), dtype=torch.float32)
            self.variance = torch.zeros_like(self.mean) if with_variance else None
            self.updates.zero_()

    def updated_weights(self, block: int = 0, blocks: Sequence[int] = (1,)) -> dict[str, Tensor | None]:
        """Returns what an update writes. Any further copies of a share are rounded once the weight is whole again."""
        if self.share is None:
            return self.weights(block, blocks)
        own = self.own(self.weight)
        written = {"weight": own} if self.master is None else {"weight": self.master, "copy": own}
        return dict.fromkeys(self.weights()) | {k: split_blocks(x, blocks)[block] for k, x in written.items()}

    def weights(self, block: int = 0, blocks: Sequence[int] = (1,)) -> dict[str, Tensor | None]:
        """Returns each form of the weight, or of one of the matrices that are stacked in it, for a kernel's table."""
        weight, copy = (self.weight, self.copy) if self.weight.dtype == torch.float32 else (None, self.weight)
        fp8_bytes, fp8_range = (self.fp8.bytes_of(self.parameter), self.fp8.range) if self.fp8 else (None, None)
        whole = {"weight": weight, "copy": copy, "fp8_bytes": fp8_bytes}
        own = {kind: None if x is None else split_blocks(x, blocks)[block] for kind, x in whole.items()}
        return own | {"fp8_range": fp8_range}

    def buffers(self) -> ParameterBuffers:
        return ParameterBuffers(self.copy, self.gradient, self.fp8)
