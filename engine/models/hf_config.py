"""A BertConfig to and from Hugging Face's config.json."""

from collections.abc import Mapping
from typing import Any

from engine.errors import UserError
from engine.layer.config import TransformerConfig
from engine.models.bert import BertConfig

# For what transformers has no class for. The files are those of a BERT or MegatronBERT.
OWN_TYPE, OWN_FORMAT_VERSION = "bert-engine", 1

# By model_type: how transformers' class names start.
_CLASSES = {"bert": "Bert", "megatron-bert": "MegatronBert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_ROBERTAS = ("roberta", "xlm-roberta")

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_tanh": "gelu_pytorch_tanh",
    "relu": "relu",
    "leaky_relu": "leaky_relu",
    "squared_relu": "relu2",
    "silu": "silu",
}
_OUR_ACTIVATIONS = {theirs: ours for ours, theirs in _ACTIVATIONS.items()}
_OUR_ACTIVATIONS |= {"gelu_python": "gelu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}

# Our name: theirs, and what they assume where it is missing.
_LAYER_FIELDS = {
    "hidden_size": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "intermediate_size": ("intermediate_size", 3072),
    "attn_dropout_ratio": ("attention_probs_dropout_prob", 0.1),
    "hidden_dropout_ratio": ("hidden_dropout_prob", 0.1),
    "layer_norm_eps": ("layer_norm_eps", 1e-12),
    "initializer_range": ("initializer_range", 0.02),
}
_MODEL_FIELDS = {"num_hidden_layers": 12, "vocab_size": 30522, "max_position_embeddings": 512, "type_vocab_size": 2}
# Any other value makes another model.
_FIXED = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}
# These describe the files that the source was saved as.
_OUTDATED = ("torch_dtype", "transformers_version", "_name_or_path")


def fits_transformers(config: BertConfig) -> bool:
    return config.layer.activation in _ACTIVATIONS


def from_json(values: Mapping[str, Any], source: str) -> BertConfig:
    """The encoder with its masked-LM head. `source` starts each error."""
    model_type = values.get("model_type")
    if model_type not in (*_CLASSES, OWN_TYPE):
        raise UserError(f"{source}: model_type must be one of {', '.join(_CLASSES)}; got {model_type}")
    if model_type == OWN_TYPE and (version := values.get("format_version")) != OWN_FORMAT_VERSION:
        raise UserError(f"{source}: this bert-engine reads format {OWN_FORMAT_VERSION}; got {version}")
    for key, needed in _FIXED.items():
        if values.get(key) not in (None, needed):
            raise UserError(f"{source}: {key} must be {needed}; got {values[key]}")
    name = values.get("hidden_act", "gelu")
    activation = name if model_type == OWN_TYPE else _OUR_ACTIVATIONS.get(str(name))
    if activation is None:
        raise UserError(f"{source}: hidden_act must be one of {', '.join(_OUR_ACTIVATIONS)}; got {name}")

    roberta = model_type in _ROBERTAS
    sizes = {key: values.get(key, default) for key, default in _MODEL_FIELDS.items()}
    sizes["pad_token_id"] = int(roberta) if values.get("pad_token_id") is None else values["pad_token_id"]
    for key, size in sizes.items():
        least = 0 if key == "pad_token_id" else 1
        if not isinstance(size, int) or size < least:
            raise UserError(f"{source}: {key} must be a whole number, at least {least}; got {size!r}")
    try:
        layer = TransformerConfig(
            activation=activation,
            pre_layer_norm=values.get("pre_layer_norm", False)
            if model_type == OWN_TYPE
            else model_type == "megatron-bert",
            **{ours: values.get(theirs, default) for ours, (theirs, default) in _LAYER_FIELDS.items()},
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"{source}: {error}") from None
    return BertConfig(layer=layer, roberta=roberta, **sizes)


def to_json(config: BertConfig, inherited: Mapping[str, Any]) -> dict[str, Any]:
    """`inherited` is the config.json of the model that this one started from, or empty."""
    values = {key: value for key, value in inherited.items() if key not in _OUTDATED}
    values |= {theirs: getattr(config.layer, ours) for ours, (theirs, _) in _LAYER_FIELDS.items()}
    values |= {key: getattr(config, key) for key in (*_MODEL_FIELDS, "pad_token_id")}
    values |= {"tie_word_embeddings": True, "dtype": "float32"}
    activation, pre_layer_norm = config.layer.activation, config.layer.pre_layer_norm
    if not fits_transformers(config):
        own = {"format_version": OWN_FORMAT_VERSION, "hidden_act": activation, "pre_layer_norm": pre_layer_norm}
        return {**values, "model_type": OWN_TYPE, **own}

    values.setdefault("model_type", "roberta" if config.roberta else "megatron-bert" if pre_layer_norm else "bert")
    values.setdefault("hidden_act", _ACTIVATIONS[activation])
    family = _CLASSES[values["model_type"]]
    both_heads = config.next_sentence or inherited.get("architectures") == [f"{family}ForPreTraining"]
    return {**values, "architectures": [f"{family}ForPreTraining" if both_heads else f"{family}ForMaskedLM"]}
