"""What the Engine keeps for one parameter."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bert_engine.ops.amp import Fp8Copy, ParameterBuffers

# What a gradient buffer rests at. The optimizer tells an unused parameter by it: see csrc/kernels/optimizer.h.
NO_GRADIENT = -0.0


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

    def inherit(self, earlier: "Slot") -> None:
        self.updates.copy_(earlier.updates)
        self.copy, self.gradient = earlier.copy, earlier.gradient
        self.mean, self.variance = earlier.mean, earlier.variance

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
            self.gradient = torch.full_like(self.weight, NO_GRADIENT)
        self.parameter.grad = self.gradient

    def allocate_moments(self, with_variance: bool) -> None:
        """Those of another kind of rule are of no use, so it then starts afresh."""
        if self.mean is None or with_variance != (self.variance is not None):
            self.mean = torch.zeros_like(self.weight)
            self.variance = torch.zeros_like(self.weight) if with_variance else None
            self.updates.zero_()

    def weights(self, block: int = 0, blocks: int = 1) -> dict[str, Tensor | None]:
        """For the optimizer's table: each form of the weight, or of one of the matrices that are stacked in it."""
        weight, copy = (self.weight, self.copy) if self.weight.dtype == torch.float32 else (None, self.weight)
        fp8_bytes, fp8_range = (self.fp8.bytes_of(self.parameter), self.fp8.range) if self.fp8 else (None, None)
        whole = {"weight": weight, "copy": copy, "fp8_bytes": fp8_bytes}
        own = {kind: x if x is None or blocks == 1 else x.chunk(blocks)[block] for kind, x in whole.items()}
        return own | {"fp8_range": fp8_range}

    def buffers(self) -> ParameterBuffers:
        # In DDP's buckets a gradient of odd size may be misaligned for the kernels. Autograd then adds to it.
        aligned = self.gradient is not None and self.gradient.data_ptr() % 16 == 0
        return ParameterBuffers(self.copy, self.gradient if aligned else None, self.fp8)
