"""Brings a module into the form that the Engine trains."""

import warnings
from typing import Any

import torch
from torch import nn


def place_parameters(module: nn.Module, device: torch.device, half_type: torch.dtype | None) -> None:
    """Makes the parameters contiguous, on `device`, and fp32 unless they are frozen and of `half_type` already."""
    module.to(device)
    kept = _frozen_operands(module, half_type)
    halves = [p for p in module.parameters() if p.dtype in (torch.float16, torch.bfloat16) and id(p) not in kept]
    if halves and not kept:
        module.float()
    for parameter in halves if kept else ():
        for tensor in (parameter,) if parameter.grad is None else (parameter, parameter.grad):
            tensor.data = tensor.data.float()
    for parameter in module.parameters():
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()


def _frozen_operands(module: nn.Module, half_type: torch.dtype | None) -> set[int]:
    """Returns the ids of the frozen parameters that autocast would only round back to the type that they have."""
    asked = half_precision_parameters(module)
    return {
        id(parameter)
        for owner in module.modules()
        for parameter in owner.parameters(recurse=False)
        if parameter.dtype == half_type and not parameter.requires_grad
        if isinstance(owner, nn.Linear | nn.Embedding)
        or id(parameter) in asked
        or (hasattr(owner, "half_precision_parameters") and parameter.dim() > 1)
    }


def half_precision_parameters(module: nn.Module) -> set[int]:
    """Returns the ids of the parameters whose modules ask for a half-precision copy."""
    askers: list[Any] = [owner for owner in module.modules() if hasattr(owner, "half_precision_parameters")]
    return {id(parameter) for owner in askers for parameter in owner.half_precision_parameters()}


def fused_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if hasattr(layer, "set_options")]


def set_layer_options(module: nn.Module, options: dict[str, bool]) -> None:
    """Gives `options` to every layer that takes them."""
    if not options:
        return
    layers = fused_layers(module)
    for layer in layers:
        layer.set_options(**options)
    unused = [] if layers else [name for name, on in options.items() if on]
    if "gradient_checkpointing" in unused and _checkpoint_as_transformers_does(module):
        unused.remove("gradient_checkpointing")
    if unused:
        warnings.warn(
            f"{', '.join(unused)}: no effect, since {type(module).__name__} has none of bert-engine's layers. "
            "For a Hugging Face model, call bert_engine.replace_layers first",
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
