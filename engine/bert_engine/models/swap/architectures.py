"""The classes of transformers that can be swapped, and the family of each."""

import functools

from bert_engine.models.families import FAMILIES
from bert_engine.models.families.family import Family
from bert_engine.models.families.layout import Layout

_BY_MODULE = {
    "transformers.models.{0}.modeling_{0}".format(model_type.replace("-", "_")): family
    for model_type, family in FAMILIES.items()
}
SUPPORTED = ", ".join(family.title for family in FAMILIES.values())

# By the name of a class in transformers or torch.nn.
ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "ReLUSquaredActivation": "squared_relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}
GATES = {"GELUActivation": "geglu", "SiLU": "swiglu", "SiLUActivation": "swiglu", "Sigmoid": "glu"}

Step = tuple[str, str, str, str]  # a module's path, its parent's path, its name, and what it is


def family_of_class(kind: type) -> Family | None:
    return _BY_MODULE.get(kind.__module__)


def role_of(kind: type) -> str | None:
    """`layer`, `stack`, or the rest of the name of one of transformers' own classes, as `Model` or `ForMaskedLM`."""
    if (family := family_of_class(kind)) is None:
        return None
    ending = kind.__name__.removeprefix(family.names.classes)
    return {family.swap.layer_class: "layer", family.swap.stack_class: "stack"}.get(ending, ending)


@functools.cache
def steps_of(layout: Layout) -> tuple[Step, ...]:
    """Each module inside a layer, after its parent."""
    outputs = (layout.attention_output_dropout, layout.output_dropout)
    dropouts = (layout.attention_dropout, layout.activation_dropout, layout.position_dropout, *outputs)
    kinds = dict.fromkeys(layout.linears.values(), "linear") | dict.fromkeys(filter(None, dropouts), "dropout")
    kinds |= dict.fromkeys((layout.attention_norm, layout.outer_norm, *layout.qk_norm), "norm")
    kinds |= {layout.activation: "activation"} if layout.activation else {}
    paths = {path.rsplit(".", up)[0] for path in kinds for up in range(3)}
    return tuple((path, *path.rpartition(".")[::2], kinds.get(path, "container")) for path in sorted(paths))
