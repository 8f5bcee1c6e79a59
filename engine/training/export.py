"""Writes a run's model as a Hugging Face folder.

All of that folder but the trained weights is laid down before step 1, as the run's template. So neither a resumed run
nor an export needs the model or the tokenizer that the run started from.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from engine.errors import UserError
from engine.models.pretrained import WEIGHTS_FILE, read_json
from engine.runtime.checkpoint import read_manifest, read_weights
from engine.training.folder import RunFolder, files_under, replacing, writing
from engine.training.resume import Notes
from engine.training.task import Task

_CARRIED_FILE = "carried.safetensors"
_STEP_KEY = "bert_engine_step"  # in the weights' metadata
_SENTENCE_MODULES = "modules.json"


def carry(template: Path, tensors: Mapping[str, Tensor]) -> None:
    """Weights that the run does not train, and that the model gets as they are."""
    if tensors:
        save_tensors(tensors, template / _CARRIED_FILE)


def copy_sentence_transformers_files(source: Path, template: Path) -> None:
    for file in _sentence_transformers_files(source):
        _copy(file, template / file.relative_to(source))


def write_model(
    task: type[Task[Any]], folder: RunFolder, state: Mapping[str, Tensor], step: int, destination: Path
) -> None:
    """A new folder appears whole. In one that was exported before, files that someone has added stay."""
    check_destination(destination)
    carried, files = folder.template / _CARRIED_FILE, task.export(folder.template, state)
    weights = {**(load_file(carried) if carried.exists() else {}), **files.pop(WEIGHTS_FILE)}
    is_new = exported_step(destination) is None
    target = destination.with_name(f".{destination.name}.partial") if is_new else destination
    if is_new:
        shutil.rmtree(target, ignore_errors=True)
    for file in files_under(folder.template):
        if file != carried:
            _copy(file, target / file.relative_to(folder.template))
    for name, tensors in files.items():
        save_tensors(tensors, target / name)
    save_tensors(weights, target / WEIGHTS_FILE, {_STEP_KEY: str(step)})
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


def export(
    task_named: Callable[[str], type[Task[Any]]], run: Path, step: int | None = None, destination: Path | None = None
) -> Path:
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
    checkpoint = folder.checkpoint(step)
    task = task_named(Notes.from_json(read_manifest(checkpoint).notes, checkpoint).task)
    write_model(task, folder, read_weights(checkpoint), step, destination.absolute())
    return destination


def _sentence_transformers_files(source: Path) -> Iterator[Path]:
    if not (source / _SENTENCE_MODULES).is_file():
        return
    yield source / _SENTENCE_MODULES
    yield from (*source.glob("sentence_*_config.json"), *source.glob("config_sentence_transformers.json"))
    modules = {module.get("path") for module in read_json(source / _SENTENCE_MODULES)}
    for module in source.iterdir():
        if module.name in modules:
            yield from files_under(module)


def _copy(file: Path, to: Path) -> None:
    with replacing(to) as draft:
        to.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, draft)


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    # Copies, since safetensors refuses tensors that share memory, as Q, K and V do.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with replacing(path) as draft:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(copies, draft, {"format": "pt", **(metadata or {})})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        draft.chmod(mode)  # safetensors may leave it readable by its owner alone.
