"""Dropout's key, and dropout on its own. A mask is a function of the key, so backward draws it again."""

from typing import Any

import torch
from torch import Tensor

from engine.native import extension


def draw_keys(device: torch.device, count: int, seed: int = 0) -> list[Tensor]:
    """From torch's generator and outside any op, so that seeding, checkpointing, graphs and compilation all hold."""
    if not torch.compiler.is_compiling() and device.index is not None and device.type == "cuda":
        return extension().draw_keys(device, seed, count)
    return [torch.randint(seed, seed + 2**62, (1,), device=device) for _ in range(count)]


def draw_key(device: torch.device, seed: int = 0) -> Tensor:
    return draw_keys(device, 1, seed)[0]


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, key: Tensor) -> Tensor:
        ctx.rate, ctx.key = rate, key
        return extension().dropout(x, rate, key)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(d_output, ctx.rate, ctx.key), None, None


def dropout(x: Tensor, rate: float) -> Tensor:
    return _Dropout.apply(x, rate, draw_key(x.device)) if rate > 0 else x
