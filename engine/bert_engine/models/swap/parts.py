"""Reads a Hugging Face layer: its parameters, and what it would compute with them.

The fused layer calls none of the modules inside it. So each call reads them anew, follows what it can (a new weight,
another dropout rate, an adapter), and refuses the rest (a hook).
"""

from collections.abc import Mapping
from types import NoneType
from typing import Any, NamedTuple

from torch import Tensor, nn

from bert_engine.layer.adapters import Adapter
from bert_engine.models.families.family import Family
from bert_engine.models.families.layout import Layout
from bert_engine.models.swap import lora
from bert_engine.models.swap.architectures import ACTIVATIONS, GATES, Step
from bert_engine.models.swap.refusals import check_uncalled, class_name, refuse
from bert_engine.support.errors import UserError
from bert_engine.support.torch_private import is_intercepted, own_modules, parameter_of

Parts = dict[str | None, Any]  # modules by path; for a linear module with adapters, the one under them

_USUAL = {"linear": nn.Linear, "norm": nn.LayerNorm, "dropout": nn.Dropout}


class Settings(NamedTuple):
    """Fields of TransformerConfig."""

    hidden_size: int
    heads: int
    intermediate_size: int
    activation: str
    layer_norm_eps: float
    norm: str = "layer"
    norm_bias: bool = True
    input_norm: bool = True
    rotary_theta: float | None = None
    window: int | None = None
    max_relative_positions: int | None = None
    position_buckets: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    qk_norm: bool = False


class Rates(NamedTuple):
    attention: float
    attention_output: float
    output: float
    activation: float = 0.0
    positions: float = 0.0


def parts_of(layer: nn.Module, layout: Layout, steps: tuple[Step, ...], home: str) -> tuple[Parts, list[Adapter]]:
    """`home` is the Python module that defines the layer's class, and those of its containers."""
    parts: Parts = {"": layer}
    adapters: list[Adapter] = []
    for path, parent, name, role in steps:
        part = parts[path] = own_modules(parts[parent]).get(name)
        if part is None:
            refuse(f"a layer whose {path} is not a module")
        if is_intercepted(part):
            check_uncalled(part, path)
        kind = type(part)
        if kind is _USUAL.get(role) or (role == "container" and kind.__module__ == home):
            continue
        if role == "linear" and lora.is_lora(kind):
            parts[path] = lora.base_of(part, path)
            adapters += lora.adapters_of(part, layout.targets[path], path)
        elif role == "activation":
            _check_activation(part, layout)
        elif not _may_stand_in(kind, path, role, layout, home):
            peft = "an adapter other than LoRA, " if kind.__module__.startswith("peft.") else ""
            refuse(f"{peft}{class_name(part)} at {path}")
    return parts, adapters


def _check_activation(part: Any, layout: Layout) -> None:
    kind, known = type(part), GATES if layout.gated else ACTIVATIONS
    if kind.__name__ not in known or not kind.__module__.startswith(("torch.", "transformers.")):
        refuse(f"the activation {kind.__name__}" + (" as a gate" if layout.gated else ""))
    if kind is nn.LeakyReLU and part.negative_slope != 0.01:
        refuse(f"a LeakyReLU of slope {part.negative_slope}")


def _may_stand_in(kind: type, path: str, role: str, layout: Layout, home: str) -> bool:
    if kind is nn.Identity:
        return role == "dropout" or (path == layout.outer_norm and layout.pre_layer_norm)
    return role == "norm" and kind.__module__ == home and kind.__name__.endswith("RMSNorm")


def parameters_of(parts: Parts, layout: Layout) -> list[Any]:
    """Those of `run_layer`."""
    found: list[Any] = []
    for pieces in layout.parameters.values():
        if len(pieces) == 1:
            found.append(parameter_of(parts[pieces[0][0]], pieces[0][1]))
            continue
        tensors = tuple([parameter_of(parts[path], name) for path, name in pieces])
        found.append(
            _with_zeros(tensors, [parts[path] for path, _ in pieces]) if NoneType in map(type, tensors) else tensors
        )
    return found


def _with_zeros(biases: tuple[Tensor | None, ...], linears: list[Any]) -> tuple[Tensor, ...] | None:
    some = next((bias for bias in biases if bias is not None), None)
    if some is None:
        return None
    pairs = zip(biases, linears, strict=True)
    return tuple(some.new_zeros(linear.out_features) if bias is None else bias for bias, linear in pairs)


def settings_of(parts: Parts, family: Family) -> Settings:
    layout = family.layout
    attention, output = parts[layout.attention], parts[layout.output]
    hidden, head_size = output.out_features, getattr(attention, layout.head_size)
    _check_attention(vars(attention), head_size, family)
    heads = parts[layout.attention_output].in_features // head_size
    kv_heads = parts[layout.qkv[1]].out_features // head_size if layout.qkv[1:] else heads
    norm, outer = _norm_of(parts[layout.attention_norm]), parts[layout.outer_norm]
    input_norm = type(outer) is not nn.Identity
    if input_norm and _norm_of(outer) != norm:
        refuse("two norms in one layer that differ in eps, in kind or in having a bias")
    if any(_norm_of(parts[path]) != (norm[0], "rms", False) for path in layout.qk_norm):
        refuse("a norm of Q or K that is no RMSNorm with the eps of the layer's other norms")
    name = type(parts[layout.activation]).__name__ if layout.activation else "GELUActivation"
    activation = (GATES if layout.gated else ACTIVATIONS)[name]
    try:
        rotation, relative = family.swap.rotation(attention), family.swap.relative_positions(attention)
    except UserError as error:
        refuse(str(error).removesuffix(" is not supported"))
    shape = (None if kv_heads == heads else kv_heads, None if heads * head_size == hidden else head_size)
    return Settings(
        hidden,
        heads,
        output.in_features,
        activation,
        *norm,
        input_norm,
        *rotation,
        *relative,
        *shape,
        bool(layout.qk_norm),
    )


def _check_attention(attributes: Mapping[str, Any], head_size: int, family: Family) -> None:
    if family.causal and not (attributes["is_causal"] and vars(attributes["config"]).get("is_causal", True)):
        refuse(f"a {family.title} without its causal mask (is_causal)")
    if not family.causal and (attributes.get("is_causal") or attributes.get("is_decoder")):
        refuse("a decoder (is_decoder, cross-attention)")
    usual = 1.0 if family.layout.scales_queries else head_size**-0.5
    if attributes.get("scaling", usual) != usual:
        refuse(f"an attention scaling of {attributes['scaling']}, which is not 1 / sqrt(head size)")


def _norm_of(norm: Any) -> tuple[float, str, bool]:
    if type(norm) is not nn.LayerNorm:
        return norm.variance_epsilon, "rms", False
    if parameter_of(norm, "weight") is None:
        refuse("a LayerNorm without a weight")
    return norm.eps, "layer", parameter_of(norm, "bias") is not None


def rates_of(parts: Parts, family: Family, even_in_eval: bool = False) -> Rates:
    """Each dropout follows the mode of its own module, as in transformers, where Monte Carlo dropout relies on it."""
    layout = family.layout
    attention = parts[layout.attention]
    if family.swap.old_interface:
        first = _rate(parts.get(layout.attention_dropout), even_in_eval)
    elif not (even_in_eval or attention.training):  # It reads only the rate of its dropout module.
        first = 0.0
    elif layout.attention_dropout:
        first = getattr(parts[layout.attention_dropout], "p", 0.0)
    else:
        first = getattr(attention, layout.attention_rate)
    return Rates(
        first,
        _rate(parts.get(layout.attention_output_dropout), even_in_eval),
        _rate(parts.get(layout.output_dropout), even_in_eval),
        _rate(parts.get(layout.activation_dropout), even_in_eval),
        _rate(parts.get(layout.position_dropout), even_in_eval),
    )


def _rate(dropout: Any, even_in_eval: bool) -> float:
    return dropout.p if type(dropout) is nn.Dropout and (even_in_eval or dropout.training) else 0.0
