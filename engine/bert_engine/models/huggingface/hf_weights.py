"""A model's weights to and from Hugging Face's names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bert_engine.models.adapter import merged
from bert_engine.models.config import EncoderConfig
from bert_engine.models.encoder import Encoder
from bert_engine.models.families import family_of
from bert_engine.models.growth import grow_tables
from bert_engine.models.huggingface.hf_names import (
    BY_WORD,
    CLASSIFIER,
    WORD_HEADS,
    blocks_of,
    head_names,
    names_of,
    prefix_of,
)
from bert_engine.support.errors import UserError

_NAMED_IN_A_NOTICE = 8


class Imported(NamedTuple):
    new_heads: list[str]  # what the source lacked, and so keeps its initial values
    carried: dict[str, Tensor]  # what the model has no use for, but its export should hold
    dropped: list[str]
    grown: list[str]  # how the tables that are larger than the source's were filled


def as_hugging_face(state: Mapping[str, Tensor], config: EncoderConfig) -> dict[str, Tensor]:
    """A state dict without the vocabulary's padding, and with its adapters merged. A tied decoder is left out."""
    weights, family = _views(merged(state, config), config), family_of(config)
    if "decoder" in state and "word_bias" in state and family.names.decoder_has_bias:
        head = family.masked_lm(config)  # Untied, transformers keeps the bias twice, and reads the decoder's.
        weights[f"{head.output}.bias"] = weights[str(head.word_bias)]
    return weights


def _views(state: Mapping[str, Tensor], config: EncoderConfig) -> dict[str, Tensor]:
    names = names_of(config)
    views: dict[str, Tensor] = {}
    for ours, tensor in state.items():
        tensor = tensor[: config.vocab_size] if ours in BY_WORD else tensor
        views |= dict(zip(names[ours], blocks_of(ours, tensor, len(names[ours]), config), strict=True))
    return views


def _under_current_names(weights: Mapping[str, Tensor], config: EncoderConfig) -> dict[str, Tensor]:
    """A bare encoder's names lack the prefix, and old checkpoints call a norm's parameters gamma and beta."""
    family, found = family_of(config), {}
    in_encoder = {
        name.partition(".")[0] for name in (family.names.layers, *family.names.modules.values(), *family.names.beside)
    }
    floats = {name: tensor for name, tensor in weights.items() if tensor.is_floating_point()}
    for name, tensor in family.renamed(floats, config).items():
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)).removeprefix(f"{family.names.prefix}.")
        found[prefix_of(config) + name if name.partition(".")[0] in in_encoder else name] = tensor
    return found


def _fold_decoder(weights: dict[str, Tensor], config: EncoderConfig, source: str) -> None:
    """Some files repeat the tied tensors under the decoder's names, and some have them only there."""
    head, (words,) = family_of(config).word_head(config), names_of(config)["words"]
    if head.word_bias and (bias := weights.pop(f"{head.output}.bias", None)) is not None:
        weights[head.word_bias] = bias
    weight = weights.pop(f"{head.output}.weight", None) if config.tied else None
    if weight is None or torch.equal(weights.setdefault(words, weight), weight) or config.head not in WORD_HEADS:
        return
    raise UserError(
        f"{source}: by config.json the decoder must be tied to the word embeddings; {head.output}.weight differs"
    )


def load_hugging_face(
    model: Encoder,
    weights: Mapping[str, Tensor],
    source: str,
    keep_head: bool = True,
    saved: EncoderConfig | None = None,
) -> Imported:
    """Copies `weights` into `model`. A head may be missing whole, but nothing else.

    Without `keep_head`, a classifier's last matrix keeps its initial values. `saved` is the config of the weights,
    where the model has more words or positions.
    """
    config = model.config
    left = _under_current_names(weights, config)
    _fold_decoder(left, config, source)
    grown = grow_tables(left, saved or config, config)
    state = {name: tensor for name, tensor in model.state_dict().items() if ".lora." not in name}
    if "frequencies" in state:
        left.setdefault(names_of(config)["frequencies"][0], state["frequencies"])
    parts = {title: [names[ours][0] for ours in names if ours in state] for title, names in head_names(config).items()}
    for name in () if keep_head else parts.get(CLASSIFIER, ()):
        left.pop(name, None)
    new_heads = [title for title, names in parts.items() if names and left.keys().isdisjoint(names)]
    if config.head == "logit_score" and new_heads:
        raise UserError(f"{source} lacks {names_of(config)['decoder'][0]}, which gives its scores")
    new = {name for title in new_heads for name in parts[title]}
    for name, target in _views(state, config).items():
        if name in new:
            continue
        if name not in left:
            raise UserError(f"{source}: the weights lack {name}")
        if (found := left.pop(name)).shape != target.shape:
            raise UserError(f"{source}: by config.json, {name} must be {list(target.shape)}; got {list(found.shape)}")
        target.copy_(found)
    carried = {name: tensor for name, tensor in left.items() if name.startswith(_carried_modules(config))}
    return Imported(new_heads, carried, sorted(left.keys() - carried.keys()), grown)


def _carried_modules(config: EncoderConfig) -> tuple[str, ...]:
    family = family_of(config)
    # transformers' classifiers have no place for a pooler that they do not use.
    beside = [name for name in family.names.beside if name != "pooler" or config.head in ("masked_lm", "none")]
    heads = [family.names.next_sentence_head] if family.names.next_sentence_head and config.head == "masked_lm" else []
    return tuple(f"{module}." for module in (*(prefix_of(config) + name for name in beside), *heads))


def notices(imported: Imported, source: str) -> list[str]:
    """What a user should hear of an import."""
    lines = [
        "The run starts with a new classifier"
        if head == CLASSIFIER
        else f"{source} has no {head}, so the run starts with a new one"
        for head in imported.new_heads
    ]
    lines += imported.grown
    if dropped := imported.dropped:
        more = len(dropped) - _NAMED_IN_A_NOTICE
        named = ", ".join(dropped[:_NAMED_IN_A_NOTICE]) + (f" and {more} more" if more > 0 else "")
        lines.append(f"Left out, as no part of this task: {named}")
    return lines
