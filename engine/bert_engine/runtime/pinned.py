"""Memory on the host for a checkpoint's tensors, from which they are written while training goes on."""

import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

_ALIGNMENT = 256  # bytes


class PinnedMemory:
    """One page-locked block, to which a GPU copies at the speed of its bus. Making it takes seconds, so it is kept.

    torch's own pinned allocator would round each tensor up to a power of two, and never give the memory back.
    """

    def __init__(self, sizes: list[int], device: torch.device) -> None:
        size = sum(map(_aligned, sizes))
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_POPULATE", 0)
        self._block, self._used = mmap.mmap(-1, size, flags), 0
        address = torch.frombuffer(self._block, dtype=torch.uint8).data_ptr()
        with torch.cuda.device(device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, 0))
        weakref.finalize(self, _unregister, address, self._block).atexit = False

    @classmethod
    def if_possible(cls, sizes: list[int], device: torch.device) -> "PinnedMemory | None":
        """Returns None where the system will not lock so much. Plain memory is only slower."""
        try:
            return cls(sizes, device)
        except (OSError, torch.cuda.CudaError):
            with suppress(RuntimeError):  # CUDA keeps its error for the next launch to report.
                torch.ones(1, device=device)
            return None

    def reset(self) -> None:
        """Gives up all the copies that were made so far."""
        self._used = 0

    def copy(self, tensor: Tensor) -> Tensor:
        """Queues the copy, which is whole once the stream has got that far. What does not fit takes plain memory."""
        if not 0 < tensor.nbytes <= len(self._block) - self._used:
            return copy_to_host(tensor)
        place = torch.frombuffer(self._block, dtype=tensor.dtype, count=tensor.numel(), offset=self._used)
        self._used += _aligned(tensor.nbytes)
        return place.view(tensor.shape).copy_(tensor, non_blocking=True)


def copy_to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _unregister(address: int, block: mmap.mmap) -> None:
    """`block` is an argument so that it outlives its registration."""
    torch.cuda.cudart().cudaHostUnregister(address)
