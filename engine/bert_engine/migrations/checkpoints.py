"""Brings the JSON of an older checkpoint, and of the run's notes in it, up to today's format."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from bert_engine.migrations.model_keys import unlearned_keys


def upgrade_manifest(content: dict[str, Any], version: int) -> dict[str, Any]:
    """Version 1 left no frozen weight out."""
    return {"left_out": {}, **content} if version == 1 else content


def upgrade_notes(values: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew no task but masked LM, and kept neither progress nor digests of the template.

    Version 2 learned no keys from the data.
    """
    if values.get("version") == 1:
        config = {"task.name": "masked_lm", **values["config"]}
        values = {"progress": {}, "template": {}, **values, "config": config, "version": 2}
    if values.get("version") == 2:
        values = {**values, "learned": unlearned_keys(values["config"]["task.name"]), "version": 3}
    return values


def check_file_without_digest(path: Path) -> None:
    """A file of a template of version 1 must at least parse. Raises what its parser raises."""
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".safetensors":
        safe_open(path, "pt")
