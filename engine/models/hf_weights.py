"""A Bert's weights under Hugging Face's names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import UserError
from engine.models.bert import Bert, BertConfig


class Imported(NamedTuple):
    new_heads: list[str]  # what the source lacked, and so keeps its initial values
    carried: dict[str, Tensor]  # what the model has no use for, but its export should hold
    dropped: list[str]


def _prefix(config: BertConfig) -> str:
    return "roberta" if config.roberta else "bert"


def _pair(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.weight": f"{theirs}.weight", f"{ours}.bias": f"{theirs}.bias"}


def _head_names(config: BertConfig) -> dict[str, dict[str, str]]:
    if config.roberta:
        head, dense, norm = "lm_head", "lm_head.dense", "lm_head.layer_norm"
    else:
        head, dense, norm = "cls.predictions", "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"
    return {
        "masked-LM head": {**_pair("head", dense), **_pair("head_norm", norm), "word_bias": f"{head}.bias"},
        "pooler": _pair("pooler", f"{_prefix(config)}.pooler.dense"),
        "next-sentence head": _pair("next_sentence", "cls.seq_relationship"),
    }


def _names(config: BertConfig) -> dict[str, str]:
    """Their name for each of ours. `{}` stands for query, key and value, which we keep as one."""
    prefix, pre = _prefix(config), config.layer.pre_layer_norm
    names = {
        "words": f"{prefix}.embeddings.word_embeddings.weight",
        "positions": f"{prefix}.embeddings.position_embeddings.weight",
        "token_types": f"{prefix}.embeddings.token_type_embeddings.weight",
        **_pair("norm", f"{prefix}.encoder.ln" if pre else f"{prefix}.embeddings.LayerNorm"),
    }
    modules = {
        "attn_qkv": "attention.self.{}",
        "attn_o": "attention.output.dense",
        "attn_n": "ln" if pre else "attention.output.LayerNorm",
        "inter_": "intermediate.dense",
        "output_": "output.dense",
        "norm_": "attention.ln" if pre else "output.LayerNorm",
    }
    for index in range(config.num_hidden_layers):
        for ours, theirs in modules.items():
            for kind in ("weight", "bias"):
                names[f"layers.{index}.{ours}{kind[0]}"] = f"{prefix}.encoder.layer.{index}.{theirs}.{kind}"
    for head in _head_names(config).values():
        names |= head
    return names


def as_hugging_face(state: Mapping[str, Tensor], config: BertConfig) -> dict[str, Tensor]:
    """Views of a Bert's state dict, without the vocabulary's padding. The decoder is left out, as it is tied."""
    names = _names(config)
    views: dict[str, Tensor] = {}
    for ours, tensor in state.items():
        theirs = names[ours]
        if "{}" in theirs:
            views |= dict(zip(map(theirs.format, ("query", "key", "value")), tensor.chunk(3), strict=True))
        else:
            views[theirs] = tensor[: config.vocab_size] if ours in ("words", "word_bias") else tensor
    return views


def _current_name(name: str, config: BertConfig) -> str:
    """A bare encoder's names lack the prefix, and old checkpoints call a norm's parameters gamma and beta."""
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    return f"{_prefix(config)}.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name


def _fold_decoder(weights: dict[str, Tensor], config: BertConfig, source: str) -> None:
    """Some files repeat the tied tensors under the decoder's names, and some have them only there."""
    names = _names(config)
    decoder = names["word_bias"].replace(".bias", ".decoder")
    if (bias := weights.pop(f"{decoder}.bias", None)) is not None:
        weights[names["word_bias"]] = bias
    weight = weights.pop(f"{decoder}.weight", None)
    if weight is not None and not torch.equal(weights.setdefault(names["words"], weight), weight):
        raise UserError(f"{source}: the decoder must be tied to the word embeddings; {decoder}.weight differs")


def load_hugging_face(model: Bert, weights: Mapping[str, Tensor], source: str) -> Imported:
    """Copies `weights` into `model`. A head may be missing whole, but nothing else."""
    config = model.config
    left = {_current_name(name, config): tensor for name, tensor in weights.items() if tensor.is_floating_point()}
    _fold_decoder(left, config, source)
    targets, heads = as_hugging_face(model.state_dict(), config), _head_names(config)
    new_heads = [
        head for head, names in heads.items() if all(name in targets and name not in left for name in names.values())
    ]
    new = {name for head in new_heads for name in heads[head].values()}
    for name, target in targets.items():
        if name in new:
            continue
        if name not in left:
            raise UserError(f"{source}: the weights lack {name}")
        if (found := left.pop(name)).shape != target.shape:
            raise UserError(f"{source}: by config.json, {name} must be {list(target.shape)}; got {list(found.shape)}")
        target.copy_(found)
    of_heads = {name for names in heads.values() for name in names.values()}
    return Imported(new_heads, {name: left[name] for name in left.keys() & of_heads}, sorted(left.keys() - of_heads))
