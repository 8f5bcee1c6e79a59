"""The files that sentence-transformers adds to a model's folder."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from bert_engine.models.huggingface.folders import read_json

MODULES_FILE = "modules.json"


def copy_sentence_files(source: Path, destination: Path) -> None:
    for file in _files(source):
        copy = destination / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _files(source: Path) -> Iterator[Path]:
    if not (source / MODULES_FILE).is_file():
        return
    yield source / MODULES_FILE
    yield from (*source.glob("sentence_*_config.json"), *source.glob("config_sentence_transformers.json"))
    modules = {module.get("path") for module in read_json(source / MODULES_FILE)}
    for module in source.iterdir():
        if module.name in modules:
            yield from (file for file in module.rglob("*") if file.is_file())
