"""Reads the adapters of one of PEFT's linear modules, in the state that it is in at this call."""

from typing import Any

from torch import nn

from engine.layer.adapters import Adapter
from engine.models.swap.refusals import check_uncalled, class_name, refuse
from engine.torch_private import own_modules, parameter_of


def is_lora(kind: type) -> bool:
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def base_of(wrapper: Any, path: str) -> nn.Module:
    base = own_modules(wrapper)["base_layer"]
    if type(base) is not nn.Linear:
        refuse(f"{class_name(base)} under LoRA at {path}")
    check_uncalled(base, path)
    return base


def adapters_of(wrapper: Any, target: str, path: str) -> list[Adapter]:
    if wrapper.disable_adapters:
        if wrapper.merged_adapters:
            wrapper.unmerge()  # as its own forward does
        return []
    if wrapper.merged_adapters:
        return []
    children, found = own_modules(wrapper), []
    firsts, seconds, dropouts = (own_modules(children[name]) for name in ("lora_A", "lora_B", "lora_dropout"))
    for name in wrapper.active_adapters:
        if name not in firsts:
            continue
        if name in wrapper.lora_variant:
            variant = "DoRA (use_dora)" if wrapper.use_dora.get(name) else type(wrapper.lora_variant[name]).__name__
            refuse(f"the LoRA variant {variant} at {path}")
        a, b, rate = _weight(firsts[name], path), _weight(seconds[name], path), _rate(dropouts[name], path)
        found.append(Adapter(target, a, b, wrapper.scaling[name], rate))
    return found


def _weight(linear: Any, path: str) -> Any:
    if type(linear) is not nn.Linear:
        refuse(f"{class_name(linear)} as a LoRA matrix at {path}")
    check_uncalled(linear, path)
    if parameter_of(linear, "bias") is not None:
        refuse(f"lora_bias at {path}")
    return parameter_of(linear, "weight")


def _rate(dropout: Any, path: str) -> float:
    if type(dropout) is nn.Identity:
        return 0.0
    if type(dropout) is not nn.Dropout:
        refuse(f"{class_name(dropout)} as LoRA's dropout at {path}")
    return dropout.p if dropout.training else 0.0
