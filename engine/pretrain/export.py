"""Writes a run's model as a Hugging Face folder.

All of that folder but the trained weights is laid down before step 1, as the run's template. So neither a resumed run
nor an export needs the model or the tokenizer that the run started from.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from engine.data.tokenizer import Tokenizer
from engine.errors import UserError
from engine.models import hf_config
from engine.models.bert import BertConfig
from engine.models.hf_weights import as_hugging_face
from engine.models.pretrained import CONFIG_FILE, WEIGHTS_FILE, Pretrained, read_json
from engine.pretrain.folder import RunFolder, replacing, writing
from engine.runtime.checkpoint import read_weights

_CARRIED_FILE = "carried.safetensors"
_STEP_KEY = "bert_engine_step"  # in the weights' metadata
_SENTENCE_MODULES = "modules.json"


def write_template(
    folder: RunFolder, config: BertConfig, tokenizer: Tokenizer, source: Pretrained | None, carried: dict[str, Tensor]
) -> None:
    shutil.rmtree(folder.template, ignore_errors=True)  # of a start that never reached a checkpoint
    with writing(folder.template):
        tokenizer.save(folder.template, config.max_length)
    with replacing(folder.template / CONFIG_FILE) as draft:
        draft.write_text(json.dumps(hf_config.to_json(config, source.settings if source else {}), indent=2) + "\n")
    if carried:
        _save_tensors(carried, folder.template / _CARRIED_FILE, {})
    if source:
        for file in _sentence_transformers_files(source.folder):
            _copy(file, folder.template / file.relative_to(source.folder))


def write_model(folder: RunFolder, state: Mapping[str, Tensor], step: int, destination: Path) -> None:
    """A new folder appears whole. In one that was exported before, files that someone has added stay."""
    check_destination(destination)
    config = Pretrained.find(folder.template).config
    carried = folder.template / _CARRIED_FILE
    weights = {**(load_file(carried) if carried.exists() else {}), **as_hugging_face(state, config)}
    is_new = exported_step(destination) is None
    target = destination.with_name(f".{destination.name}.partial") if is_new else destination
    if is_new:
        shutil.rmtree(target, ignore_errors=True)
    for file in _files_under(folder.template):
        if file != carried:
            _copy(file, target / file.relative_to(folder.template))
    _save_tensors(weights, target / WEIGHTS_FILE, {_STEP_KEY: str(step)})
    if is_new:
        with writing(destination):
            target.replace(destination)


def exported_step(destination: Path) -> int | None:
    """None unless `write_model` wrote the weights there."""
    try:
        with safe_open(destination / WEIGHTS_FILE, "pt") as weights:
            return int((weights.metadata() or {})[_STEP_KEY])
    except (OSError, SafetensorError, KeyError):
        return None


def check_destination(destination: Path) -> None:
    taken = any(destination.iterdir()) if destination.is_dir() else destination.exists()
    if taken and exported_step(destination) is None:
        raise UserError(f"{destination} holds files that bert-engine did not write, or damaged ones; move it away")


def export(run: Path, step: int | None = None, destination: Path | None = None) -> Path:
    """From a kept checkpoint, by default the last. The run may be going on meanwhile."""
    folder = RunFolder(run)
    kept = folder.kept_steps()
    if not kept:
        raise UserError(f"{run} must be the output folder of a run; there is no checkpoint in {folder.checkpoints}")
    step = kept[-1] if step is None else step
    if step not in kept:
        raise UserError(f"{run} has no checkpoint of step {step}; it keeps those of {', '.join(map(str, kept))}")
    if destination is not None and exported_step(destination) is not None:
        raise UserError(f"{destination} holds a model already; move it away, or choose another folder")
    destination = destination or run / f"model-{step}"
    write_model(folder, read_weights(folder.checkpoint(step)), step, destination.absolute())
    return destination


def _sentence_transformers_files(source: Path) -> Iterator[Path]:
    if not (source / _SENTENCE_MODULES).is_file():
        return
    yield source / _SENTENCE_MODULES
    yield from (*source.glob("sentence_*_config.json"), *source.glob("config_sentence_transformers.json"))
    modules = {module.get("path") for module in read_json(source / _SENTENCE_MODULES)}
    for module in source.iterdir():
        if module.name in modules:
            yield from _files_under(module)


def _files_under(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _copy(file: Path, to: Path) -> None:
    with replacing(to) as draft:
        to.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, draft)


def _save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    # Copies, since safetensors refuses tensors that share memory, as Q, K and V do.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with replacing(path) as draft:
        try:
            save_file(copies, draft, {"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        shutil.copymode(path.with_name(CONFIG_FILE), draft)  # safetensors may leave it readable by its owner alone.
