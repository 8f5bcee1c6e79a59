"""Finds a model by its name: its folder, its task, and the keys that the run around it hands on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bert_engine.models.heads import HEADS
from bert_engine.models.huggingface.pretrained import CONFIG_FILE, find_folder, read_json
from bert_engine.support.errors import UserError
from bert_engine.support.yaml_mapping import read_mapping
from bert_engine.tasks.embed.recipe import has_recipe


@dataclass(frozen=True)
class FoundModel:
    name: str
    folder: Path
    run: Mapping[str, Any]  # the config of the run that made it, if that lies around it

    @classmethod
    def find(cls, name: str) -> "FoundModel":
        folder = find_folder(name)
        run = folder.absolute().parent
        in_a_run = (run / "template").is_dir() and (run / "config.yaml").is_file()
        return cls(name, folder, read_mapping(run / "config.yaml") if in_a_run else {})

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    def task(self) -> str:
        if self.run:
            return self.run.get("task", {}).get("name", "masked_lm")
        settings = read_json(self.folder / CONFIG_FILE)
        names = settings.get("architectures") if isinstance(settings, dict) else None
        architecture = str(names[0]).replace("ForPreTraining", "ForMaskedLM") if names else "Model"
        head = next((model for model in HEADS.values() if architecture.endswith(model.class_ending)), None)
        if head and head.has_labels:
            return head.kind
        if has_recipe(self.folder) or (head and head.kind == "none"):
            return "embed"
        if head:
            return head.kind
        raise UserError(
            f"{self.name} is a {architecture}, and not a model of classes, tags, embeddings or masked words"
        )

    def stored_keys(self, task: str) -> dict[str, Any]:
        """Returns what it was trained with, by dotted key."""
        if not self.run or self.task() != task:
            return {}
        sections = ("task", "data", "train")
        return {f"{name}.{key}": value for name in sections for key, value in self.run.get(name, {}).items()}
