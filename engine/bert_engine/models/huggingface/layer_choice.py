"""Keeps some of a pretrained model's layers, as the start of a smaller model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError

_LAYER = re.compile(r"((?:^|\.)layers?\.)(\d+)(?=\.)")


def choose_layers(wanted: int | Sequence[int], count: int) -> tuple[int, ...]:
    """A number of layers is spread evenly, from the first to the last."""
    if isinstance(wanted, int) and 0 < wanted <= count:
        return tuple(round(place * (count - 1) / max(wanted - 1, 1)) for place in range(wanted))
    if isinstance(wanted, int) or not wanted or list(wanted) != sorted(set(wanted) & set(range(count))):
        raise UserError(
            f"model.keep_layers must be a number from 1 to {count}, or a rising list of layers from 0 to {count - 1}; "
            f"got {wanted if isinstance(wanted, int) else list(wanted)}"
        )
    return tuple(wanted)


def config_with_layers(config: EncoderConfig, kept: Sequence[int]) -> EncoderConfig:
    local = config.local
    places = tuple(place for place, layer in enumerate(kept) if local and layer in local.layers)
    return replace(
        config, num_hidden_layers=len(kept), local=local._replace(layers=places) if local and places else None
    )


def weights_with_layers(weights: Mapping[str, Tensor], kept: Sequence[int]) -> dict[str, Tensor]:
    places, found = {str(layer): place for place, layer in enumerate(kept)}, {}
    for name, tensor in weights.items():
        if not (match := _LAYER.search(name)):
            found[name] = tensor
        elif match[2] in places:
            found[f"{name[: match.start(2)]}{places[match[2]]}{name[match.end(2) :]}"] = tensor
    return found
