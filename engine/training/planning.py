"""What the first process settles before training: where the run starts, on which data, and for how long."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from engine.errors import UserError
from engine.models.pretrained import Pretrained
from engine.training import export, origin
from engine.training.config import RunConfig
from engine.training.folder import RunFolder
from engine.training.resume import Notes, Resumption, find_resumption
from engine.training.task import Report, Task


@dataclass(frozen=True)
class Plan:
    """Small enough to send to the other processes."""

    config: RunConfig  # with every value resolved
    notes: Notes
    first_step: int = 0  # that of the checkpoint to load
    finished: bool = False


class Planned(NamedTuple):
    plan: Plan
    task: Task[Any]
    model: nn.Module | None = None  # with the weights that a new run starts from


def make_plan(kind: type[Task[Any]], config: RunConfig, folder: RunFolder, report: Report) -> Planned:
    """A refusal changes no file of the run."""
    export.check_destination(folder.model)
    if resumption := find_resumption(folder, report):
        return _plan_the_rest(kind, config, folder, resumption, report)
    if export.exported_step(folder.model) is not None:
        raise UserError(f"{folder.path} holds a finished model, but no checkpoint to go on from; choose another output")
    return _plan_from_the_start(kind, config, folder, report)


def _plan_from_the_start(kind: type[Task[Any]], config: RunConfig, folder: RunFolder, report: Report) -> Planned:
    source = origin.find_source(config.model.init_from) if config.model.init_from else None
    config = origin.with_architecture(config, source.config if source else None)
    with origin.seeded(config.engine.seed):
        task, model = kind.begin(config, source, folder, report)
    config = _settle_steps(task)
    notes = Notes(config.flat(), task.fingerprints, origin.digest_weights(source) if source else None)
    return Planned(Plan(config, notes), task, model)


def _plan_the_rest(
    kind: type[Task[Any]], config: RunConfig, folder: RunFolder, resumption: Resumption, report: Report
) -> Planned:
    then, described = resumption.notes, Pretrained.find(folder.template).config
    _check_source(config, resumption)
    config = origin.with_architecture(config, described if config.model.init_from else None)
    resumption.check_config(config)
    task = kind.reopen(config, folder, then.fingerprints, report)
    config = _settle_steps(task)
    resumption.check_length(config, report)
    finished = export.exported_step(folder.model) == resumption.step == config.total_steps
    notes = Notes(config.flat(), then.fingerprints, then.source_weights)
    return Planned(Plan(config, notes, resumption.step, finished), task)


def _check_source(config: RunConfig, resumption: Resumption) -> None:
    """Under its old name the source is not read again, so it may be long gone."""
    before, now = resumption.notes.config["model.init_from"], config.model.init_from
    if now == before:
        return
    if not (now and before and origin.digest_weights(origin.find_source(now)) == resumption.notes.source_weights):
        raise resumption.refusal(config, f"model.init_from was {before} and is now {now}, which is another model")


def _settle_steps(task: Task[Any]) -> RunConfig:
    if (epochs := task.config.train.epochs) is not None:
        task.config = task.config.updated({"train.steps": task.steps_for(epochs), "train.epochs": None})
    return task.config
