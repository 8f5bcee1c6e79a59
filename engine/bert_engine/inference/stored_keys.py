"""The keys that a model was trained with and needs in order to be used, which `model/` keeps in a file of its own."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bert_engine.models.huggingface.folders import read_json
from bert_engine.support.atomic import replacing
from bert_engine.support.errors import UserError
from bert_engine.tasks import task_named

KEYS_FILE, _VERSION = "bert_engine.json", 1
_READING_KEYS = ("data.text_column", "data.seq_length")


def keys_of(task: str, evaluating: bool = True) -> tuple[str, ...]:
    """Returns those that bear on a model's predictions, and with `evaluating` also on its scores."""
    kind = task_named(task)
    return ("task.name", *_READING_KEYS, *kind.prediction_keys, *(kind.evaluation_keys if evaluating else ()))


def write_keys(folder: Path, config: Mapping[str, Any]) -> None:
    """`config` is a run's, by dotted key."""
    task = config.get("task.name", "masked_lm")
    keys = {"task.name": task} | {key: config[key] for key in keys_of(task) if key in config}
    with replacing(folder / KEYS_FILE) as draft:
        draft.write_text(json.dumps({"version": _VERSION, "keys": keys}, indent=2) + "\n")


def read_keys(folder: Path) -> dict[str, Any] | None:
    """Returns None for a model that has no such file."""
    path = folder / KEYS_FILE
    if not path.is_file():
        return None
    stored = read_json(path)
    if not isinstance(stored, dict) or stored.get("version") != _VERSION or not isinstance(stored.get("keys"), dict):
        raise UserError(f"{path} must be in format {_VERSION}; if a later bert-engine wrote it, upgrade")
    if unknown := stored["keys"].keys() - set(keys_of(str(stored["keys"].get("task.name")))):
        raise UserError(f"{path} has the key {min(unknown)}, which this bert-engine does not know; upgrade it")
    return stored["keys"]
