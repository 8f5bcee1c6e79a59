"""Every use of torch's private Python names, which any upgrade may change. csrc/torch_private.h has those of C++."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.autograd import forward_ad


def version_of(tensor: Tensor) -> int | None:
    """A count of its edits in place; None for a tensor made under `inference_mode`, which keeps none."""
    return None if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """For many tensors, none of them made under `inference_mode`."""
    return [tensor._version for tensor in tensors]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table itself, which is far quicker to read than its attributes."""
    return module._parameters


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules
