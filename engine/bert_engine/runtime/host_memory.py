"""Memory on the host for copies of a GPU's tensors, from which they are written while training goes on."""

import mmap
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 256  # bytes


class HostMemory:
    """One block, whose pages a thread touches ahead. Page faults would otherwise take most of the first copy's time."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._block: mmap.mmap | bytearray = bytearray()
        with suppress(OSError, ValueError):  # Without a block, each copy allocates for itself.
            self._block = mmap.mmap(-1, sum(map(_aligned, sizes)), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._used, self._is_pinned = 0, False
        pages = np.frombuffer(self._block, np.uint8)[:: mmap.PAGESIZE]
        self._touching = threading.Thread(target=np.copyto, args=(pages, np.uint8(0)), daemon=True)
        self._touching.start()

    def pin(self, device: torch.device) -> None:
        """Locks the pages if the system allows it, so that a GPU copies at the speed of its bus. That takes seconds.

        torch's own pinned allocator would round each tensor up to a power of two, and never give the memory back.
        """
        self._touching.join()
        address = np.frombuffer(self._block, np.uint8).ctypes.data
        try:
            with torch.cuda.device(device):
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(self._block), 0))
        except torch.cuda.CudaError:
            with suppress(RuntimeError):  # CUDA keeps its error for the next launch to report.
                torch.ones(1, device=device)
        else:
            self._is_pinned = True
            weakref.finalize(self, _unregister, address, self._block).atexit = False

    def reset(self) -> None:
        """Gives up all the copies that were made so far."""
        self._used = 0

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy to pinned memory is whole once the stream has got that far. What does not fit takes plain memory."""
        if not 0 < tensor.nbytes <= len(self._block) - self._used:
            return copy_to_host(tensor)
        self._touching.join()
        place = torch.frombuffer(self._block, dtype=tensor.dtype, count=tensor.numel(), offset=self._used)
        self._used += _aligned(tensor.nbytes)
        return place.view(tensor.shape).copy_(tensor, non_blocking=self._is_pinned)


def copy_to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _unregister(address: int, block: object) -> None:
    """`block` is an argument so that it outlives its registration."""
    torch.cuda.cudart().cudaHostUnregister(address)
