"""What a stack of layers works out once for a call, and hands to each layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.layer.adapters import Adapter
from bert_engine.layer.handle import LayerHandle
from bert_engine.layer.packing import Packing, packing_of, trust
from bert_engine.models.swap.heads import Reads


class Reading(NamedTuple):
    """What one call of a layer runs with."""

    handle: LayerHandle
    parameters: list[Any]
    adapters: Sequence[Adapter]
    training: bool
    position_dropout: float
    key: Tensor | None = None  # for its dropout, if that was drawn ahead


class Rotation:
    """None stands for the usual. Like a Plan it is no tuple, since FSDP would round the tensors in one."""

    def __init__(self, positions: Tensor | None, frequencies: Tensor | None) -> None:
        self.positions, self.frequencies = positions, frequencies


class Plan:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # of the states that the stack returns
        self.packing: Packing | None = None
        self.replaces_mask = False  # Then a layer takes `mask`, whatever it is given.
        self.mask: Tensor | None = None
        self.windowed = True  # A mask that the caller has spelt out is taken as it is: not causal, and with no window.
        self.rotation: Rotation | None = None  # with its positions in the shape of the states
        # Where nobody watches, the states go from layer to layer packed, and in the type to compute in.
        self.last: nn.Module | None = None
        self.readings: dict[nn.Module, Reading] | None = None

    def pack(self, keep: Tensor, reads: Reads, labels: Tensor | None, has_distances: bool) -> bool:
        """Leaves out the padded rows if nothing reads them. Returns whether there are any."""
        kept, scored = _on_host(keep, labels)
        if kept.all():
            return False
        is_read = (scored > kept).any() or not (reads is Reads.REAL_ROWS or kept[:, 0].all())
        if not is_read and not (has_distances and _has_holes(kept)):
            self.packing = packing_of(kept, keep.device)
            trust(self.packing.cu_seqlens)
        return True

    def rotate(self, rotation: Rotation, shape: Sequence[int], device: torch.device) -> None:
        positions = rotation.positions
        if positions is not None:
            positions = positions.to(device, torch.int32).expand(*shape).contiguous()
            positions = positions if self.packing is None else positions.flatten()[self.packing.positions]
        self.rotation = Rotation(positions, rotation.frequencies)


def can_wait(device: torch.device) -> bool:
    """For the values of a tensor."""
    recording = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not recording and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _has_holes(kept: np.ndarray) -> bool:
    """Closing one would bring the tokens on its two sides nearer."""
    return bool((kept[:, 0] + (kept[:, 1:] > kept[:, :-1]).sum(1) > 1).any())


def _on_host(keep: Tensor, labels: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are kept, and those that a loss reads. This is the one wait of a forward."""
    if labels is None:
        kept = keep.cpu().numpy()
        return kept, kept
    kept, scored = torch.stack([keep, labels.to(keep.device).reshape(keep.shape) != -100]).cpu().numpy()
    return kept, scored
