"""`model.lora` in a run of any task. The frozen weights are written once, into the template."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from bert_engine.models import adapter
from bert_engine.models.config import EncoderConfig, Lora
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.runtime.precision import HALF_TYPES
from bert_engine.support.atomic import replacing
from bert_engine.training import origin
from bert_engine.training.checkpoints.notes import Notes
from bert_engine.training.checkpoints.weights import save_tensors, trained_state

FROZEN_FILE, ADAPTER_FILE = "frozen.safetensors", "adapter_model.safetensors"
_SOURCE_KEY = "source"  # in the frozen weights' metadata


def lora_of(notes: Notes) -> Lora | None:
    keys = {name: notes.config.get(f"model.lora.{name}") for name in Lora._fields}
    return None if keys["rank"] is None else Lora(**keys)  # type: ignore[arg-type]


def begin(model: Any, lora: Lora, source: Pretrained, template: Path) -> None:
    adapter.attach(model, lora)
    trained = trained_state(model)
    frozen = {name: tensor for name, tensor in model.state_dict().items() if name not in trained}
    save_tensors(frozen, template / FROZEN_FILE, {_SOURCE_KEY: source.hub_name or str(source.folder.resolve())})


def reopen(model: Any, lora: Lora, template: Path) -> None:
    adapter.attach(model, lora)
    model.load_state_dict(load_file(template / FROZEN_FILE), strict=False)


def round_frozen(model: Any, precision: str) -> None:
    """Casts the layers' frozen weights to the type that they compute in, so that the Engine keeps each once."""
    for layer in model.layers if precision in HALF_TYPES else ():
        for weight in layer.half_precision_parameters():
            weight.data = weight.data.to(HALF_TYPES[precision])


def merged(trained: Mapping[str, Tensor], lora: Lora, template: Path) -> dict[str, Tensor]:
    """Returns the state dict with the adapters merged into the frozen weights, as the source had them."""
    return adapter.merged({**load_file(template / FROZEN_FILE), **trained}, _described(lora, template))


def write_adapter(
    trained: Mapping[str, Tensor], lora: Lora, template: Path, folder: Path, metadata: Mapping[str, str], init_from: str
) -> None:
    """The adapter names its source where that is now, since it may have been moved while the run was stopped."""
    with safe_open(template / FROZEN_FILE, "pt") as frozen:
        source = frozen.metadata()[_SOURCE_KEY]
    if files := origin.local_weight_files(init_from):
        source = str(files[0].parent.resolve())
    settings, tensors = adapter.peft_files(trained, _described(lora, template), source)
    save_tensors(tensors, folder / ADAPTER_FILE, metadata)
    with replacing(folder / "adapter_config.json") as draft:
        draft.write_text(json.dumps(settings, indent=2) + "\n")


def _described(lora: Lora, template: Path) -> EncoderConfig:
    return replace(Pretrained.find(template).config, lora=lora)
