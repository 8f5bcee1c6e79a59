"""Reads a Hugging Face layer: its parameters, and what it would compute with them.

The fused layer calls none of the modules inside it. So each call reads them anew, follows what it can (a new weight,
another dropout rate), and refuses the rest (LoRA, a hook).
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from engine.errors import UserError
from engine.models.swap.architectures import ACTIVATIONS, Layout

Parts = dict[str, Any]  # modules by path

_TORCH_CLASSES = {kind.__name__: kind for kind in (nn.Linear, nn.LayerNorm, nn.Dropout)}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Settings(NamedTuple):
    hidden_size: int
    heads: int
    intermediate_size: int
    activation: str
    layer_norm_eps: float


class Rates(NamedTuple):
    attention: float
    attention_output: float
    output: float


def refuse(what: str) -> NoReturn:
    raise UserError(
        f"bert-engine's layers do not support {what}; engine.restore_layers(model) goes back to transformers'"
    )


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Those that torch calls for every module."""
    every = torch.nn.modules.module
    forward = every._global_forward_hooks or every._global_forward_pre_hooks
    return bool(forward or every._global_backward_hooks or every._global_backward_pre_hooks)


def _has_users_hooks(module: nn.Module) -> bool:
    """Those with which transformers records attentions stay for good once hidden states have been asked for."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in module._forward_hooks.values())


def _describe(part: object) -> str:
    kind = type(part)
    name = f"{kind.__module__}.{kind.__name__}"
    return f"LoRA or another adapter ({name}); merge it first," if name.startswith("peft.") else name


def parts_of(layer: nn.Module, layout: Layout, home: str) -> Parts:
    """`home` is the Python module that defines the layer's class, and those of its containers."""
    parts: Parts = {"": layer}
    for path, parent, name, torch_class in layout.steps:
        part = parts[path] = parts[parent]._modules.get(name)
        kind = type(part)
        if part is None:
            refuse(f"a layer whose {path} is not a module")
        if path == layout.activation:
            if kind.__name__ not in ACTIVATIONS or not kind.__module__.startswith(("torch.", "transformers.")):
                refuse(f"the activation {kind.__name__}")
        elif kind is not _TORCH_CLASSES[torch_class] if torch_class else kind.__module__ != home:
            refuse(f"{_describe(part)} at {path}")
        if "forward" in part.__dict__ or (has_hooks(part) and _has_users_hooks(part)):
            refuse(f"a hook or a patched forward inside a layer, at {path}")
    return parts


def parameters_of(parts: Parts, layout: Layout) -> list[Tensor]:
    """The sixteen of `run_layer`. A step is bound by the host, so this goes around nn.Module's slow attributes."""
    found = []
    for path, name in layout.parameters:
        parameter = parts[path]._parameters.get(name)
        found.append(_stand_in(parts[path], name) if parameter is None else parameter)
    return found


def _stand_in(module: Any, name: str) -> Tensor:
    """The plain tensor that nn.DataParallel or FSDP has put in a parameter's place, or zeros for a missing bias."""
    if module.weight is None:
        refuse("a LayerNorm without a weight")
    tensor = getattr(module, name)
    return module.weight.new_zeros(module.weight.shape[0]) if tensor is None else tensor


def settings_of(parts: Parts, layout: Layout) -> Settings:
    attention, intermediate, eps = parts[layout.attention], parts[layout.intermediate], parts[layout.outer_norm].eps
    hidden, head_size = intermediate.in_features, getattr(attention, layout.head_size)
    if attention.is_causal:
        refuse("a decoder (is_decoder, cross-attention)")
    if parts[layout.qkv[0]].out_features != hidden:
        refuse("attention that is narrower or wider than hidden_size (pruned heads, or a head_dim of its own)")
    if attention.scaling != head_size**-0.5:
        refuse(f"an attention scaling of {attention.scaling}, which is not 1 / sqrt(head size)")
    if parts[layout.attention_norm].eps != eps:
        refuse("two norms with different eps in one layer")
    activation = ACTIVATIONS[type(parts[layout.activation]).__name__]
    return Settings(hidden, hidden // head_size, intermediate.out_features, activation, eps)


def rates_of(parts: Parts, layout: Layout, even_in_eval: bool = False) -> Rates:
    """Each dropout follows the mode of its own module, as in transformers, where Monte Carlo dropout relies on it."""
    attention, output = parts[layout.attention], parts[layout.output_dropout]
    first = parts[layout.attention_dropout].p if layout.attention_dropout else attention.attention_dropout
    middle = parts[layout.attention_output_dropout] if layout.attention_output_dropout else None
    return Rates(
        first if even_in_eval or attention.training else 0.0,
        middle.p if middle is not None and (even_in_eval or middle.training) else 0.0,
        output.p if even_in_eval or output.training else 0.0,
    )


def check_config(config: Any, output_attentions: bool | None = None) -> None:
    if config.output_attentions if output_attentions is None else output_attentions:
        refuse("output_attentions, since no kernel keeps the attention probabilities")
    # The others have masks of their own, or find the sequences of a batch in its position_ids.
    if config._attn_implementation not in (None, "sdpa", "eager"):
        refuse(f"the masks of attn_implementation={config._attn_implementation!r} (use 'sdpa' or 'eager')")


def check_types(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if parameter.dtype not in _DTYPES:
            refuse(f"{parameter.dtype} weights")
