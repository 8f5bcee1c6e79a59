"""Every use of torch's private Python names, which any upgrade may change. csrc/torch_private.h has those of C++."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree

pytree: Any = _pytree

F = TypeVar("F", bound=Callable[..., Any])


def assume_constant_result(function: F) -> F:
    """Does what `torch.compiler.assume_constant_result` does, without importing the compiler, which takes seconds."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def version_of(tensor: Tensor) -> int | None:
    """A count of its edits in place; None for a tensor made under `inference_mode`, which keeps none."""
    return None if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """For many tensors, none of them made under `inference_mode`."""
    return [tensor._version for tensor in tensors]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def backward_fills_every_grad() -> bool:
    """From inside a backward: false under `torch.autograd.grad` and `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table itself, which is far quicker to read than its attributes."""
    return module._parameters


def parameter_of(module: nn.Module, name: str) -> Tensor | None:
    """Or the plain tensor that nn.DataParallel or FSDP has put in its place."""
    own = module._parameters
    return own[name] if name in own else vars(module).get(name)


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def has_other_hooks(module: nn.Module) -> bool:
    """Besides `forward_hooks`."""
    return bool(module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call runs more than its class's forward: a hook, or a forward that was set on the instance."""
    own = module.__dict__
    hooks = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return True if hooks else "forward" in own


def has_global_hooks() -> bool:
    """Those that torch calls for every module."""
    every = nn.modules.module
    forward = every._global_forward_hooks or every._global_forward_pre_hooks
    return bool(forward or every._global_backward_hooks or every._global_backward_pre_hooks)


def is_compiled(module: nn.Module) -> bool:
    """In place, by its `compile` method."""
    return module._compiled_call_impl is not None


def leave_graph_pool(device: int, pool: Any) -> None:
    """Ends a capture's use of its memory pool. A RuntimeError says that torch has done so itself."""
    torch._C._cuda_endAllocateToPool(device, pool)
    torch._C._cuda_releasePool(device, pool)


def nvlink_counts(device: torch.device) -> list[int]:
    """Returns the number of NVLinks from `device` to each other GPU that this process sees.

    A RuntimeError says that the driver's NVML is missing or will not tell, as in some containers.
    """
    native: Any = torch._C
    matrix = native._distributed_c10d._detect_dma_connectivity(native._autograd.DeviceType.CUDA, "nvlink").matrix
    return [count for other, count in enumerate(matrix[device.index]) if other != device.index]
