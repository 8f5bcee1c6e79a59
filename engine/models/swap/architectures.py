"""The classes of transformers that can be swapped, and where each keeps the parts of a layer."""

import dataclasses
import functools
import itertools
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Layout:
    """Paths of modules, from the layer."""

    attention: str
    qkv: tuple[str, str, str]
    attention_output: str
    attention_norm: str  # between attention and feed-forward
    intermediate: str
    output: str
    outer_norm: str
    activation: str
    attention_dropout: str | None  # None where the attention module holds the rate as a number
    attention_output_dropout: str | None  # None where there is none
    output_dropout: str
    head_size: str = "attention_head_size"  # an attribute of the attention module
    pre_layer_norm: bool = False

    @functools.cached_property
    def linears(self) -> tuple[str, ...]:
        return *self.qkv, self.attention_output, self.intermediate, self.output

    @functools.cached_property
    def parameters(self) -> tuple[tuple[str, str], ...]:
        """The path and name of each, in the order of `run_layer`."""
        names = ("weight", "bias")
        rest = (self.attention_output, self.attention_norm, self.intermediate, self.output, self.outer_norm)
        return *((path, name) for name in names for path in self.qkv), *itertools.product(rest, names)

    @functools.cached_property
    def steps(self) -> tuple[tuple[str, str, str, str | None], ...]:
        """For each module, after its parent: its path, its parent's path, its name, and its class if torch's."""
        dropouts = (self.attention_dropout, self.attention_output_dropout, self.output_dropout)
        kinds = dict.fromkeys(self.linears, "Linear") | dict.fromkeys(filter(None, dropouts), "Dropout")
        kinds |= dict.fromkeys((self.attention_norm, self.outer_norm), "LayerNorm")
        paths = {path.rsplit(".", up)[0] for path in [*kinds, self.activation] for up in range(3)}
        return tuple((path, *path.rpartition(".")[::2], kinds.get(path)) for path in sorted(paths))


_BERT = Layout(
    attention="attention.self",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    intermediate="intermediate.dense",
    output="output.dense",
    outer_norm="output.LayerNorm",
    activation="intermediate.intermediate_act_fn",
    attention_dropout="attention.self.dropout",
    attention_output_dropout="attention.output.dropout",
    output_dropout="output.dropout",
)
_DISTILBERT = Layout(
    attention="attention",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    intermediate="ffn.lin1",
    output="ffn.lin2",
    outer_norm="output_layer_norm",
    activation="ffn.activation",
    attention_dropout="attention.dropout",
    attention_output_dropout=None,
    output_dropout="ffn.dropout",
)
_VIT = Layout(
    attention="attention",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    attention_output="attention.o_proj",
    attention_norm="layernorm_after",
    intermediate="mlp.fc1",
    output="mlp.fc2",
    outer_norm="layernorm_before",
    activation="mlp.activation_fn",
    attention_dropout=None,
    attention_output_dropout="dropout",
    output_dropout="dropout",
    head_size="head_dim",
    pre_layer_norm=True,
)


class Architecture(NamedTuple):
    prefix: str  # of its models' class names
    layer: str
    stack: str | None  # the class that loops over the layers; ViT has none, and no padding to drop
    layout: Layout


_ARCHITECTURES = {
    f"transformers.models.{name}.modeling_{name}": architecture
    for name, architecture in {
        "bert": Architecture("Bert", "BertLayer", "BertEncoder", _BERT),
        "roberta": Architecture("Roberta", "RobertaLayer", "RobertaEncoder", _BERT),
        "xlm_roberta": Architecture("XLMRoberta", "XLMRobertaLayer", "XLMRobertaEncoder", _BERT),
        "electra": Architecture("Electra", "ElectraLayer", "ElectraEncoder", _BERT),
        "distilbert": Architecture("DistilBert", "TransformerBlock", "Transformer", _DISTILBERT),
        "vit": Architecture("ViT", "ViTLayer", None, _VIT),
    }.items()
}
SUPPORTED = "BERT, RoBERTa, XLM-R, ELECTRA, DistilBERT and ViT"

# By the name of a class in transformers or torch.nn.
ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "squared_relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}


def architecture_of(kind: type) -> Architecture | None:
    return _ARCHITECTURES.get(kind.__module__)


def role_of(kind: type) -> str | None:
    """`layer`, `stack`, or the rest of the name of one of transformers' own classes, as `Model` or `ForMaskedLM`."""
    architecture = architecture_of(kind)
    if architecture is None:
        return None
    roles = {architecture.layer: "layer", architecture.stack: "stack"}
    return roles.get(kind.__name__, kind.__name__.removeprefix(architecture.prefix))
