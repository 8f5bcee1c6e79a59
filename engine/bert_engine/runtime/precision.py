"""What a `precision` means for autocast and for the fused layers."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from bert_engine.layer.fp8 import check_device
from bert_engine.native.target import FIRST_WITH_BF16, architecture_of
from bert_engine.runtime.preparation import fused_layers

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}

# Those that are in FP8 because of a `precision`, and not of their own config.
_switched: weakref.WeakSet[Any] = weakref.WeakSet()


def resolved(precision: str, device: torch.device) -> str:
    """Returns `precision`, or for "auto" the fastest that `device` trains in safely."""
    if device.type != "cuda":
        return "fp32" if precision == "auto" else precision
    has_bf16 = architecture_of(device) >= FIRST_WITH_BF16
    if precision == "bf16" and not has_bf16:
        name = torch.cuda.get_device_name(device)
        warnings.warn(f"{name} has no tensor cores for bf16, so fp16 is several times as fast there", stacklevel=2)
    return ("bf16" if has_bf16 else "fp16") if precision == "auto" else precision


def set_precision(module: nn.Module, precision: str, device: torch.device) -> None:
    """Turns the layers' `fp8` on for fp8, and off again for any other."""
    layers = fused_layers(module)
    if precision != "fp8":
        _switch([layer for layer in layers if layer in _switched], False)
        return
    check_device(device)
    _switch(layers, True)
    if not layers:
        warnings.warn(
            f"precision fp8 is bf16 here, since {type(module).__name__} has none of bert-engine's layers. "
            "For a Hugging Face model, call bert_engine.replace_layers first",
            stacklevel=4,
        )


@contextmanager
def without_fp8(module: nn.Module) -> Iterator[None]:
    layers = [layer for layer in module.modules() if layer in _switched]
    _switch(layers, False)
    try:
        yield
    finally:
        _switch(layers, True)


def _switch(layers: list[Any], on: bool) -> None:
    for layer in layers:
        layer.set_options(fp8=on)
        _switched.add(layer) if on else _switched.discard(layer)
