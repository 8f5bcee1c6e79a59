"""Finds what `evaluate` and `predict` are given: a model, its task, and the settings to read a file with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bert_engine.config.run import RunConfig
from bert_engine.models.huggingface.hf_config import UnsupportedModel
from bert_engine.models.huggingface.pretrained import CONFIG_FILE, Pretrained, find_folder, read_json
from bert_engine.support.errors import UserError
from bert_engine.support.yaml_mapping import read_mapping
from bert_engine.tasks import load_config
from bert_engine.tasks.embed.recipe import has_recipe
from bert_engine.training.folder import RunFolder

_TASKS = {"ForSequenceClassification": "classify", "ForTokenClassification": "tag"}
_MASKED_LM = ("ForMaskedLM", "ForPreTraining")
# Those that a run hands on, with all of `task`.
_READING_KEYS = ("text_column", "pair_column", "label_column", "quoting", "seq_length")
_KEYS = (
    *(f"data.{key}" for key in (*_READING_KEYS, "tokenizer")),
    *("engine.device", "engine.precision", "train.batch_size"),
)


@dataclass(frozen=True)
class Opened:
    name: str
    folder: Path
    run: Mapping[str, Any]  # the config of the run that made it, if that lies around it

    @classmethod
    def find(cls, name: str) -> "Opened":
        folder = find_folder(name)
        run = RunFolder(folder.absolute().parent)
        return cls(name, folder, read_mapping(run.config) if run.template.is_dir() and run.config.is_file() else {})

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    def native(self) -> Pretrained | UnsupportedModel:
        """Or why our layers do not compute it."""
        try:
            return Pretrained.find(self.name)
        except UnsupportedModel as reason:
            return reason

    def task(self, changes: Mapping[str, Any]) -> str:
        if changes.get("task.name"):
            return str(changes["task.name"]).lower()
        if self.run:
            return self.run.get("task", {}).get("name", "masked_lm")
        settings = read_json(self.folder / CONFIG_FILE)
        names = settings.get("architectures") if isinstance(settings, dict) else None
        architecture = str(names[0]) if names else "Model"
        for ending, task in _TASKS.items():
            if architecture.endswith(ending):
                return task
        if has_recipe(self.folder) or architecture.endswith("Model"):
            return "embed"
        if architecture.endswith(_MASKED_LM):
            return "masked_lm"
        raise UserError(
            f"{self.name} is a {architecture}, and not a model of classes, tags, embeddings or masked words"
        )

    def config(self, file: str, changes: Mapping[str, Any]) -> RunConfig:
        """With the run's columns and task, where `changes` do not say otherwise."""
        task, values = self.task(changes), dict[str, Any](data={"train": file}, model={"init_from": self.name})
        if self.run.get("task", {}).get("name") == task:
            values["data"] |= {key: value for key, value in self.run["data"].items() if key in _READING_KEYS}
            values |= {"task": self.run["task"], "train": {"batch_size": self.run["train"]["batch_size"]}}
        try:
            config = load_config(values, {**changes, "task.name": task})
        except UserError as error:
            raise UserError(str(error).removeprefix("the config: ")) from None
        for key in changes:
            if key not in _KEYS and not key.startswith("task."):
                raise UserError(f"{key} has no effect here; the keys are those of task, and {', '.join(_KEYS)}")
        return config
