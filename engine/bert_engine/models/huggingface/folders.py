"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_engine.support.errors import UserError
from bert_engine.support.hub import TOKENIZER_FILES, download, is_hub_name
from bert_engine.support.run_layout import SWEEP_SUMMARY, RunLayout

CONFIG_FILE, WEIGHTS_FILE, TORCH_FILE = "config.json", "model.safetensors", "pytorch_model.bin"
ADAPTER_CONFIG = "adapter_config.json"
# A run's adapter has its model's small files in this folder. Beside it, transformers would take them for a model.
ADAPTER_SETTINGS = "settings"
# Settings and tokenizers; the modules of sentence-transformers, as in 2_Dense/; and an adapter's weights.
_SMALL_FILES = (*TOKENIZER_FILES, "[0-9]*_*/*", "adapter_model.*", f"{ADAPTER_SETTINGS}/*")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def hub_name_of(name: str | Path) -> str | None:
    return None if Path(name).expanduser().is_dir() else str(name)


def locate(name: str | Path) -> Path:
    """Returns the folder with a model's or an adapter's small files, from a folder, a run or a name on the hub."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or not is_hub_name(name):
            raise UserError(f"{name} must be a model's folder, or its name on the Hugging Face hub")
        path = _download(str(name), _SMALL_FILES)
    for candidate in (path, RunLayout(path).model):
        if (candidate / CONFIG_FILE).is_file() or (candidate / ADAPTER_CONFIG).is_file():
            return candidate
    if RunLayout(path).checkpoints.is_dir():
        raise UserError(f"the run in {path} has not finished; `bert-engine export {path}` makes a model of it")
    if (path / SWEEP_SUMMARY).is_file():
        raise UserError(f"{path} holds a sweep; name one of its runs, which {SWEEP_SUMMARY} lists with the best first")
    raise UserError(f"{path} holds no model: it has no {CONFIG_FILE}")


def find_weights(folder: Path, hub_name: str | None) -> list[Path]:
    """Fetches them into `folder` where that lacks them."""
    for name in (WEIGHTS_FILE, TORCH_FILE):
        if hub_name and not all(map(Path.is_file, _files_of(folder, name) or [folder / name])):
            folder = _download(hub_name, [name.replace(".", "*.")])
        if files := _files_of(folder, name):
            return files
    raise UserError(f"{hub_name or folder} has neither {WEIGHTS_FILE} nor {TORCH_FILE}")


def _files_of(folder: Path, name: str) -> list[Path]:
    if (folder / name).is_file():
        return [folder / name]
    index = folder / f"{name}.index.json"
    return [folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()))] if index.is_file() else []


def _download(name: str, patterns: Sequence[str]) -> Path:
    return download(name, patterns, ignored=["onnx/*", "openvino/*"])
