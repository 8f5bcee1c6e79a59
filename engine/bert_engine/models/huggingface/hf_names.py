"""What transformers calls each parameter of one of our models."""

from collections.abc import Sequence

from torch import Tensor

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families import family_of

Names = dict[str, tuple[str, ...]]  # by our name; several where they keep apart what we keep as one
MASKED_LM_HEAD, CLASSIFIER = "masked-LM head", "classifier"
WORD_HEADS = ("masked_lm", "logit_score")
BY_WORD = ("words", "word_bias", "decoder")  # the parameters that have a row for each word


def blocks_of(name: str, tensor: Tensor, count: int, config: EncoderConfig) -> Sequence[Tensor]:
    """Splits our parameter `name` into the `count` tensors that transformers keeps apart. A QKV gives three."""
    is_qkv = count > 1 and name.endswith(("attn_qkvw", "attn_qkvb"))
    return tensor.split(list(config.layer.attention.widths)) if is_qkv else tensor.chunk(count)


def prefix_of(config: EncoderConfig) -> str:
    """Of the encoder's own names."""
    return "" if config.head == "none" else f"{family_of(config).names.prefix}."


def _module(ours: str, theirs: str | None) -> Names:
    return {f"{ours}.{name}": (f"{theirs}.{name}",) for name in ("weight", "bias")} if theirs else {}


def head_names(config: EncoderConfig) -> dict[str, Names]:
    """The parts that a checkpoint may lack, by what a notice calls them."""
    if config.head == "none":
        return {}
    family = family_of(config)
    head, pooler = family.head(config), f"{family.names.prefix}.pooler.dense"
    inner = _module("head", head.dense) | _module("head_norm", head.norm)
    if config.head not in WORD_HEADS:
        title = "pooler" if head.dense in (pooler, "pooler.dense") else "dense layer for its classifier"
        return {title: inner, CLASSIFIER: _module("classifier", head.output)}
    decoder = {"decoder": (f"{head.output}.weight",)} | ({"word_bias": (head.word_bias,)} if head.word_bias else {})
    return {
        MASKED_LM_HEAD: inner | decoder,
        "pooler": _module("pooler", pooler),
        "next-sentence head": _module("next_sentence", family.names.next_sentence_head),
    }


def layer_path(config: EncoderConfig, index: int) -> str:
    return f"{prefix_of(config)}{family_of(config).names.layers}.{index}"


def names_of(config: EncoderConfig) -> Names:
    """It also has names for parameters that this model lacks."""
    family, prefix = family_of(config), prefix_of(config)
    names: Names = {}
    for ours, theirs in family.names.modules.items():
        names |= {ours: (prefix + theirs,), **_module(ours, prefix + theirs)}
    for index in range(config.num_hidden_layers):
        layer = layer_path(config, index)
        for ours, pieces in family.layout.parameters.items():
            names[f"layers.{index}.{ours}"] = tuple(f"{layer}.{path}.{name}" for path, name in pieces)
    for head in head_names(config).values():
        names |= head
    return names
