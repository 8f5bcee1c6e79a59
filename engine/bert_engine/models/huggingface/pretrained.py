"""Finds and reads a model in Hugging Face's layout, without transformers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bert_engine.models.build import build_model
from bert_engine.models.config import EncoderConfig, HeadKind
from bert_engine.models.encoder import Encoder
from bert_engine.models.heads import HEADS
from bert_engine.models.huggingface import hf_config
from bert_engine.models.huggingface.folders import (
    ADAPTER_CONFIG,
    CONFIG_FILE,
    find_weights,
    hub_name_of,
    locate,
    read_json,
)
from bert_engine.models.huggingface.hf_weights import Imported, load_hugging_face
from bert_engine.models.huggingface.layer_choice import choose_layers, config_with_layers, weights_with_layers
from bert_engine.models.huggingface.peft_folders import is_merged, merged_folder
from bert_engine.models.huggingface.weight_files import read_weight_file
from bert_engine.support.errors import UserError, say


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    settings: dict[str, Any]  # its config.json
    config: EncoderConfig
    hub_name: str | None = None
    given: str = ""  # the name that it was asked for by
    kept_layers: tuple[int, ...] | None = None  # of those in its files, where `config` has only some
    files: list[Path] | None = None  # those of its weights, where they have been found already

    @classmethod
    def find(cls, name: str | Path, folder: Path | None = None) -> "Pretrained":
        """From a folder, a run's output folder, or a name on the Hugging Face hub. No weights are fetched yet."""
        folder, hub_name = folder or find_folder(name), hub_name_of(name)
        settings = read_json(folder / CONFIG_FILE)
        if not isinstance(settings, dict):
            raise UserError(f"{folder / CONFIG_FILE} must hold a JSON object")
        return cls(folder, settings, hf_config.from_json(settings, str(name)), hub_name, str(name))

    @property
    def name(self) -> str:
        return self.hub_name or (self.given if is_merged(self.folder) else str(self.folder))

    def with_layers(self, wanted: int | Sequence[int]) -> "Pretrained":
        kept, settings = choose_layers(wanted, self.config.num_hidden_layers), dict(self.settings)
        if isinstance(kinds := settings.get("layer_types"), list):
            settings["layer_types"] = [kinds[layer] for layer in kept]
        return replace(self, settings=settings, config=config_with_layers(self.config, kept), kept_layers=kept)

    def weight_files(self) -> list[Path]:
        return self.files or find_weights(self.folder, self.hub_name)

    def read_weights(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for file in self.weight_files():
            weights |= read_weight_file(file)
        return weights_with_layers(weights, self.kept_layers) if self.kept_layers else weights

    def build(self, config: EncoderConfig, keep_head: bool = True) -> tuple[Encoder, Imported]:
        """A model with these weights, for a `config` that comes from this one's. What they lack is initialized.

        A classifier's last matrix is kept only if it serves the same kind of head, with as many labels.
        """
        model = build_model(config, initialize=False)
        fits = config.head == self.config.head and len(config.labels) == len(self.config.labels)
        return model, load_hugging_face(model, self.read_weights(), self.name, keep_head and fits, self.config)

    def load(self, head: HeadKind = "masked_lm") -> Any:
        """The model for inference, which must have all of `head`."""
        if head != self.config.head and HEADS[head].has_labels:
            raise UserError(f"{self.name} has no {HEADS[head].title}")
        model, imported = self.build(self.config if head == self.config.head else self.config.with_head(head))
        if imported.new_heads:
            raise UserError(f"{self.name} has no {imported.new_heads[0]}")
        # A bare encoder leaves out whatever head its source has, and most heads leave out BERT's pooler.
        if unused := [name for name in imported.dropped if HEADS[head].has_labels and "pooler" not in name]:
            say(f"Warning: {self.name} has weights that its config.json has no place for, such as {unused[0]}")
        return model.eval()


def find_folder(name: str | Path) -> Path:
    """Returns the one with config.json and the other small files, whatever the family. An adapter is applied there."""
    folder = locate(name)
    return merged_folder(folder, str(name)) if (folder / ADAPTER_CONFIG).is_file() else folder
