"""Releases 1 and 2 kept a model's columns, threshold and prompts only in the config of the run around it."""

from pathlib import Path
from typing import Any

from bert_engine.support.yaml_mapping import read_mapping


def unlearned_keys(task: str) -> dict[str, Any]:
    """Returns values for the keys that today's runs learn. Their taggers learned only the first token of `Jean-Luc`."""
    return {"task.splitting": "text"} if task == "tag" else {}


def keys_of_surrounding_run(model: Path) -> dict[str, Any]:
    """Returns that config by dotted key, or nothing where `model` lies in no run."""
    run = model.absolute().parent
    if not ((run / "template").is_dir() and (run / "config.yaml").is_file()):
        return {}
    config = read_mapping(run / "config.yaml")
    keys = {f"{name}.{key}": value for name in ("task", "data", "train") for key, value in config.get(name, {}).items()}
    keys = {"task.name": "masked_lm"} | keys
    return keys | {key: value for key, value in unlearned_keys(keys["task.name"]).items() if keys.get(key) is None}
