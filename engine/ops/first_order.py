"""The fused backward passes have no derivative of their own. Asking for one is an error, never a silent zero."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("bert-engine's fused ops do not support double backward (a gradient of their gradient)")


def first_order_only(gradients: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Call on a backward's results, with the tensors that they depend on. It acts only under `create_graph=True`."""
    if not torch.is_grad_enabled():
        return gradients
    return [None if gradient is None else _Refuse.apply(gradient, *sources) for gradient in gradients]
