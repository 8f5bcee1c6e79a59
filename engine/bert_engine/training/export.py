"""Writes a run's model as a Hugging Face folder.

All of that folder but the trained weights is laid down before step 1, as the run's template. So neither a resumed run
nor an export needs the model or the tokenizer that the run started from.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from bert_engine.inference.stored_keys import write_keys
from bert_engine.models.huggingface.folders import ADAPTER_SETTINGS, WEIGHTS_FILE
from bert_engine.runtime.checkpoint import MANIFEST, read_manifest, read_weights
from bert_engine.support.atomic import replacing
from bert_engine.support.disk import is_taken
from bert_engine.support.errors import UserError
from bert_engine.tasks import task_named
from bert_engine.training import lora
from bert_engine.training.checkpoints.best import kept_metrics, read_best
from bert_engine.training.checkpoints.notes import Notes
from bert_engine.training.checkpoints.template import check_template
from bert_engine.training.checkpoints.weights import save_tensors
from bert_engine.training.folder import RunFolder, files_under
from bert_engine.training.logging.metrics import last_metrics
from bert_engine.training.model_card import write_card

_CARRIED_FILE = "carried.safetensors"
_STEP_KEY = "bert_engine_step"  # in the weights' metadata


def carry(template: Path, tensors: Mapping[str, Tensor]) -> None:
    """Stores the weights that the run does not train, and that the model gets as they are."""
    if tensors:
        save_tensors(tensors, template / _CARRIED_FILE)


def finish(folder: RunFolder, notes: Notes, state: Mapping[str, Tensor], step: int) -> None:
    """The model comes last, since it marks the run as finished."""
    check_template(folder.template, notes.template)
    if adapters := lora.lora_of(notes):
        metadata, source = {_STEP_KEY: str(step)}, notes.config["model.init_from"]
        finished = task_named(notes.task).finished(folder.template, state)
        lora.write_adapter(finished, adapters, folder.template, folder.adapter, metadata, source)
        _write_settings(folder.template, notes, folder.adapter / ADAPTER_SETTINGS)
    _write_model(folder, notes, state, step, Path(os.path.realpath(folder.model)), kept_metrics(folder))


def _write_model(
    folder: RunFolder,
    notes: Notes,
    state: Mapping[str, Tensor],
    step: int,
    destination: Path,
    metrics: Mapping[str, Any],
) -> None:
    """A new folder appears whole. In one that was exported before, files that someone has added stay."""
    check_destination(destination)
    state = task_named(notes.task).finished(folder.template, state)
    if adapters := lora.lora_of(notes):
        state = lora.merged(state, adapters, folder.template)
    carried, files = folder.template / _CARRIED_FILE, task_named(notes.task).export(folder.template, state)
    weights = {**(load_file(carried) if carried.exists() else {}), **files.pop(WEIGHTS_FILE)}
    with replacing(destination) if exported_step(destination) is None else nullcontext(destination) as target:
        _write_settings(folder.template, notes, target)
        write_card(target, notes, metrics)
        for name, tensors in files.items():
            save_tensors(tensors, target / name)
        save_tensors(weights, target / WEIGHTS_FILE, {_STEP_KEY: str(step)})


def _write_settings(template: Path, notes: Notes, target: Path) -> None:
    """Writes all that a model needs beside the weights that the run has."""
    for file in [template / name for name in notes.template] or files_under(template):
        if file not in (template / _CARRIED_FILE, template / lora.FROZEN_FILE):
            _copy(file, target / file.relative_to(template))
    write_keys(target, notes.config | notes.learned)


def exported_step(destination: Path, weights_file: str = WEIGHTS_FILE) -> int | None:
    """Returns the step of the weights in `destination`, or None unless a run wrote them."""
    try:
        with safe_open(destination / weights_file, "pt") as weights:
            return int((weights.metadata() or {})[_STEP_KEY])
    except (OSError, SafetensorError, KeyError):
        return None


def check_destination(destination: Path, weights_file: str = WEIGHTS_FILE) -> None:
    if is_taken(destination) and exported_step(destination, weights_file) is None:
        raise UserError(f"{destination} holds files that bert-engine did not write, or damaged ones; move it away")


def export(run: Path, step: int | None = None, destination: Path | None = None) -> Path:
    """Writes the model that the run keeps, or that of one of its checkpoints. The run may be going on meanwhile."""
    folder = RunFolder(run)
    kept = folder.kept_steps()
    if not kept:
        raise UserError(f"{run} must be the output folder of a run; there is no checkpoint in {folder.checkpoints}")
    checkpoint = folder.checkpoint(step if step in kept and step else kept[-1])
    notes = Notes.from_json(read_manifest(checkpoint).notes, checkpoint)
    best = notes.progress.best.step if notes.progress.best else kept[-1]
    step = best if step is None else step
    if step not in (steps := sorted({*kept, best})):
        raise UserError(f"{run} has no checkpoint of step {step}; it keeps those of {', '.join(map(str, steps))}")
    may_replace, destination = destination is None, destination or run / f"model-{step}"
    if exported_step(destination) is not None and (destination.is_symlink() or not may_replace):
        raise UserError(f"{destination} holds a model already; move it away, or choose another folder")
    check_template(folder.template, notes.template)
    is_own = checkpoint == folder.checkpoint(step)
    state = read_weights(checkpoint) if is_own else read_best(folder, step, f"export --step {kept[-1]}")
    of_step = notes.progress.best if notes.progress.best and step == best else notes.progress
    logged = last_metrics(folder.metrics, up_to=step)
    metrics = logged if logged.get("step") == step else {}
    _write_model(folder, notes.with_tuned(of_step.tuned), state, step, Path(os.path.realpath(destination)), metrics)
    return destination


@contextmanager
def as_model(name: str) -> Iterator[str]:
    """Yields `name`, or a temporary export where that is a checkpoint or a run that has not finished."""
    path, step = Path(name).expanduser(), None
    if (path / MANIFEST).is_file():
        path, step = path.resolve().parents[1], read_manifest(path).step
    elif not RunFolder(path).kept_steps() or RunFolder(path).model.exists():
        yield name
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield str(export(path, step, Path(scratch, "model")))


def _copy(file: Path, to: Path) -> None:
    with replacing(to) as draft:
        shutil.copyfile(file, draft)
