"""Finds a model by its name: its folder, its task, and the keys that it was trained with."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bert_engine.inference.stored_keys import KEYS_FILE, read_keys
from bert_engine.migrations.model_keys import keys_of_surrounding_run
from bert_engine.models.heads import HEADS
from bert_engine.models.huggingface.folders import CONFIG_FILE, find_weights, hub_name_of, read_json
from bert_engine.models.huggingface.pretrained import find_folder
from bert_engine.models.huggingface.sentence_modules import model_type, read_settings
from bert_engine.support.errors import UserError
from bert_engine.tasks.search.cross_encoders import cross_encoder_task


@dataclass(frozen=True)
class FoundModel:
    name: str
    folder: Path
    keys: Mapping[str, Any]  # what it was trained with, by dotted key, as far as its files tell

    @classmethod
    def find(cls, name: str) -> "FoundModel":
        folder = find_folder(name)
        return cls(name, folder, read_keys(folder) or keys_of_surrounding_run(folder) or _keys_of_cross_encoder(folder))

    @cached_property
    def weight_files(self) -> list[Path]:
        """It fetches them, which for a name on the hub may take a request even where they are here."""
        return find_weights(self.folder, hub_name_of(self.name))

    def files(self) -> list[Path]:
        """Returns those of its settings and its weights, which it fetches."""
        small = (path for pattern in ("*.json", "[0-9]*_*/*") for path in self.folder.glob(pattern))
        return sorted({*small, *self.weight_files} - {self.folder / KEYS_FILE})

    def label_names(self) -> set[str]:
        return set(map(str, (read_settings(self.folder / CONFIG_FILE).get("id2label") or {}).values()))

    def task(self) -> str:
        if self.keys:
            return self.keys["task.name"]
        settings = read_json(self.folder / CONFIG_FILE)
        names = settings.get("architectures") if isinstance(settings, dict) else None
        architecture = str(names[0]).replace("ForPreTraining", "ForMaskedLM") if names else "Model"
        head = next((model for model in HEADS.values() if architecture.endswith(model.class_ending)), None)
        if head and head.has_labels:
            return head.kind
        if model_type(self.folder) or (head and head.kind == "none"):  # embed refuses the modules that it lacks.
            return "embed"
        if head and head.kind == "logit_score":
            raise UserError(f"{self.name} is a decoder, which may embed or rerank; set task.name to embed or rerank")
        if head:
            return head.kind
        raise UserError(
            f"{self.name} is a {architecture}, and not a model of classes, tags, answers, embeddings or words"
        )


def _keys_of_cross_encoder(folder: Path) -> dict[str, Any]:
    """One of several classes is a classifier that never takes a single text."""
    task = cross_encoder_task(folder)
    return {} if task is None else {"task.name": task} | ({"data.pair_column": "pair"} if task == "classify" else {})
