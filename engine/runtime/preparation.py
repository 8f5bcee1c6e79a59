"""Brings a module, and each call's inputs, into the form that the Engine trains."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

_NORMS = (nn.LayerNorm, nn.RMSNorm)


def place_parameters(module: nn.Module, device: torch.device) -> None:
    """Makes every floating-point parameter a contiguous fp32 one on `device`. A refused module is left as it was."""
    for name, parameter in module.named_parameters():
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            raise ValueError(f"the Engine needs parameters that have values; {name} has none yet")
        if parameter.dtype == torch.float64 or parameter.is_complex():
            raise TypeError(f"the Engine trains fp32 parameters; {name} is {parameter.dtype}. Call model.float() first")
    if not any(parameter.requires_grad and parameter.numel() for parameter in module.parameters()):
        raise ValueError(f"the Engine needs a parameter that requires a gradient; {type(module).__name__} has none")
    module.to(device)
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in module.parameters()):
        module.float()
    for parameter in module.parameters():
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()


def decaying_parameters(module: nn.Module) -> set[int]:
    """The ids of those that take weight decay. Biases and norms are told by shape first, since names mislead."""
    return {
        id(parameter)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if parameter.dim() > 1 and not isinstance(owner, _NORMS) and name not in ("bias", "bias_k", "bias_v")
    }


def half_precision_parameters(module: nn.Module) -> set[int]:
    """The ids of those whose modules ask for a half-precision copy."""
    askers: list[Any] = [owner for owner in module.modules() if hasattr(owner, "half_precision_parameters")]
    return {id(parameter) for owner in askers for parameter in owner.half_precision_parameters()}


def set_layer_options(module: nn.Module, options: dict[str, bool]) -> None:
    """Gives `options` to every layer that takes them."""
    if not options:
        return
    layers: list[Any] = [layer for layer in module.modules() if hasattr(layer, "set_options")]
    for layer in layers:
        layer.set_options(**options)
    unused = [] if layers else [name for name, on in options.items() if on]
    if "gradient_checkpointing" in unused and _checkpoint_as_transformers_does(module):
        unused.remove("gradient_checkpointing")
    if unused:
        warnings.warn(
            f"{', '.join(unused)}: no effect, since {type(module).__name__} has none of bert-engine's layers. "
            "For a Hugging Face model, call engine.replace_layers first",
            stacklevel=4,
        )


def _checkpoint_as_transformers_does(module: nn.Module) -> bool:
    models: list[Any] = [
        model for model in module.modules() if getattr(model, "supports_gradient_checkpointing", False)
    ]
    for model in models:
        # Newer versions have renamed it.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    return bool(models)


def moved(value: Any, device: torch.device) -> Any:
    """`value` with its tensors on `device`, inside plain lists, tuples and dicts too."""
    if isinstance(value, Tensor):
        return value if value.device == device else value.to(device, non_blocking=device.type == "cuda")
    if type(value) in (list, tuple):
        items = [moved(item, device) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if type(value) is dict:
        items = list(value.values())
        there = moved(items, device)
        return value if there is items else dict(zip(value, there, strict=True))
    return value
