"""Dropout's key, and dropout on its own. A mask is a function of the key, so backward draws it again."""

import functools

import torch
from torch import Tensor

from bert_engine.native import extension


@functools.cache  # `device.type` takes microseconds
def _is_numbered_gpu(device: torch.device) -> bool:
    return device.index is not None and device.type == "cuda"


def draw_keys(device: torch.device, count: int, seed: int = 0) -> list[Tensor]:
    """From torch's generator and outside any op, so that seeding, checkpointing, graphs and compilation all hold."""
    if not torch.compiler.is_compiling() and _is_numbered_gpu(device):
        return extension().draw_keys(device, seed, count)
    return [torch.randint(seed, seed + 2**62, (1,), device=device) for _ in range(count)]


def draw_key(device: torch.device, seed: int = 0) -> Tensor:
    return draw_keys(device, 1, seed)[0]


def dropout(x: Tensor, rate: float) -> Tensor:
    return extension().dropout(x, rate, draw_key(x.device)) if rate > 0 else x
