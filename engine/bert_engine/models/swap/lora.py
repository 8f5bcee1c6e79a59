"""Reads the adapters of one of PEFT's linear modules, in the state that it is in at this call."""

from typing import Any

from torch import nn

from bert_engine.layer.adapters import Adapter
from bert_engine.models.swap.refusals import check_uncalled, class_name, refuse
from bert_engine.support.torch_private import is_intercepted, own_modules, parameter_of


def is_lora(kind: type) -> bool:
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def base_of(wrapper: Any, path: str) -> nn.Module:
    return _plain(own_modules(wrapper)["base_layer"], path)


def adapters_of(wrapper: Any, target: str, path: str) -> list[Adapter]:
    if wrapper.merged_adapters:
        if wrapper.disable_adapters:
            wrapper.unmerge()  # as its own forward does
        return []
    if wrapper.disable_adapters:
        return []
    children, found = own_modules(wrapper), []
    for name in wrapper.active_adapters:
        if (first := own_modules(children["lora_A"]).get(name)) is None:
            continue
        if name in wrapper.lora_variant:
            variant = "DoRA (use_dora)" if wrapper.use_dora.get(name) else type(wrapper.lora_variant[name]).__name__
            refuse(f"the LoRA variant {variant} at {path}")
        second = _plain(own_modules(children["lora_B"])[name], path)
        if parameter_of(second, "bias") is not None:
            refuse(f"lora_bias at {path}")
        a: Any = parameter_of(_plain(first, path), "weight")
        b: Any = parameter_of(second, "weight")
        rate = _rate(own_modules(children["lora_dropout"])[name], path)
        found.append(Adapter(target, a, b, wrapper.scaling[name], rate))
    return found


def _plain(linear: nn.Module, path: str) -> nn.Module:
    if type(linear) is not nn.Linear:
        refuse(f"{class_name(linear)} within LoRA at {path}")
    if is_intercepted(linear):
        check_uncalled(linear, path)
    return linear


def _rate(dropout: Any, path: str) -> float:
    if type(dropout) is nn.Identity:
        return 0.0
    if type(dropout) is not nn.Dropout:
        refuse(f"{class_name(dropout)} as LoRA's dropout at {path}")
    return dropout.p if dropout.training else 0.0
