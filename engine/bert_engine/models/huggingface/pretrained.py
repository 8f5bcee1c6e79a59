"""Finds and reads a model in Hugging Face's layout, without transformers."""

import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from bert_engine.models.build import build_model
from bert_engine.models.config import EncoderConfig, HeadKind
from bert_engine.models.encoder import Encoder
from bert_engine.models.heads import HEADS
from bert_engine.models.huggingface import hf_config
from bert_engine.models.huggingface.hf_weights import Imported, load_hugging_face
from bert_engine.support.errors import UserError

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
TORCH_FILE = "pytorch_model.bin"
# A tokenizer's files and the settings of sentence-transformers; then the weights of its own modules, as in 2_Dense/.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "[0-9]*_*/*"]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    settings: dict[str, Any]  # its config.json
    config: EncoderConfig
    hub_name: str | None = None

    @classmethod
    def find(cls, name: str | Path, folder: Path | None = None) -> "Pretrained":
        """From a folder, a run's output folder, or a name on the Hugging Face hub. No weights are fetched yet."""
        folder, hub_name = folder or find_folder(name), hub_name_of(name)
        settings = read_json(folder / CONFIG_FILE)
        if not isinstance(settings, dict):
            raise UserError(f"{folder / CONFIG_FILE} must hold a JSON object")
        return cls(folder, settings, hf_config.from_json(settings, str(name)), hub_name)

    @property
    def name(self) -> str:
        return self.hub_name or str(self.folder)

    def weight_files(self) -> list[Path]:
        return find_weights(self.folder, self.hub_name)

    def read_weights(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for file in self.weight_files():
            try:
                safe = file.suffix == ".safetensors"
                weights |= load_file(file) if safe else torch.load(file, map_location="cpu", weights_only=True)
            except (OSError, EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
                raise UserError(f"cannot read the weights in {file}: {_first_line(error)}") from None
        return weights

    def build(self, config: EncoderConfig, keep_head: bool = True) -> tuple[Encoder, Imported]:
        """A model with these weights, for a `config` that comes from this one's. What they lack is drawn.

        A classifier's last matrix is kept only if it serves the same kind of head, with as many labels.
        """
        model = build_model(config, draw=False)
        fits = config.head == self.config.head and len(config.labels) == len(self.config.labels)
        return model, load_hugging_face(model, self.read_weights(), self.name, keep_head and fits, self.config)

    def load(self, head: HeadKind = "masked_lm") -> Any:
        """The model for inference, which must have all of `head`."""
        if head != self.config.head and HEADS[head].has_labels:
            raise UserError(f"{self.name} has no {HEADS[head].title}")
        model, imported = self.build(self.config if head == self.config.head else self.config.with_head(head))
        if imported.new_heads:
            raise UserError(f"{self.name} has no {imported.new_heads[0]}")
        return model.eval()


def hub_name_of(name: str | Path) -> str | None:
    return None if Path(name).expanduser().is_dir() else str(name)


def find_folder(name: str | Path) -> Path:
    """The one with config.json and the other small files, whatever the family."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _model_within(path)
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)):
        raise UserError(f"{name} must be a model's folder, or its name on the Hugging Face hub")
    return _model_within(_download(str(name), _SMALL_FILES))


def find_weights(folder: Path, hub_name: str | None) -> list[Path]:
    for name in (WEIGHTS_FILE, TORCH_FILE):
        folder = _download(hub_name, [name.replace(".", "*.")]) if hub_name else folder
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]
    raise UserError(f"{hub_name or folder} has neither {WEIGHTS_FILE} nor {TORCH_FILE}")


def _model_within(folder: Path) -> Path:
    for candidate in (folder, folder / "model"):
        if (candidate / CONFIG_FILE).is_file():
            return candidate
    if (folder / "checkpoints").is_dir():
        raise UserError(f"the run in {folder} has not finished; `bert-engine export {folder}` makes a model of it")
    raise UserError(f"{folder} holds no model: it has no {CONFIG_FILE}")


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*"]))
    except Exception as error:  # The client raises its own errors, and those of whichever HTTP library it uses.
        raise UserError(f"{name} is no folder here, and the Hugging Face hub gave: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
