"""What the first process settles before training: where the run starts, on which data, and for how long."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from bert_engine.config.run import RunConfig
from bert_engine.inference.report import check_folder
from bert_engine.models.config import Lora
from bert_engine.models.huggingface.peft_folders import is_merged
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.disk import stamp
from bert_engine.support.errors import Report, UserError
from bert_engine.tasks import task_named
from bert_engine.training import export, lora, origin, setup
from bert_engine.training.architecture import with_architecture
from bert_engine.training.checkpoints.notes import Notes
from bert_engine.training.checkpoints.resume import Resumption, before_decay, find_resumption
from bert_engine.training.checkpoints.template import check_template, digest_files, digest_template
from bert_engine.training.datasets.base import TrainingData
from bert_engine.training.folder import RunFolder
from bert_engine.training.logging.metrics import last_logged_step
from bert_engine.training.logging.trackers import outdate_records
from bert_engine.training.reuse import once


@dataclass(frozen=True)
class RunPlan:
    """Small enough to send to the other processes."""

    config: RunConfig  # with every value resolved
    notes: Notes
    first_step: int = 0  # that of the checkpoint to load
    finished: bool = False


class Planned(NamedTuple):
    plan: RunPlan
    data: TrainingData
    model: nn.Module | None = None  # with the weights that a new run starts from


def make_plan(config: RunConfig, folder: RunFolder, devices: int, report: Report) -> Planned:
    """Starts a run or finds where it goes on. A refusal changes no file of the run."""
    export.check_destination(folder.model)
    check_folder(folder.report)
    if config.model.lora:
        export.check_destination(folder.adapter, lora.ADAPTER_FILE)
    resumption = find_resumption(folder, report)
    config = _settle_batch(config, devices, resumption, report)
    if resumption:
        return _plan_the_rest(config, folder, resumption, report)
    if export.exported_step(folder.model) is not None:
        raise UserError(f"{folder.path} holds a finished model, but no checkpoint to go on from; choose another output")
    return _plan_from_the_start(config, folder, report)


def _plan_from_the_start(config: RunConfig, folder: RunFolder, report: Report) -> Planned:
    for key in ("train", "valid", "tokenizer"):
        folder.refuse_as_input(f"data.{key}", getattr(config.data, key))
    folder.refuse_as_input("model.init_from", config.model.init_from)
    source = origin.find_source(config.model.init_from) if config.model.init_from else None
    if source and config.model.lora and is_merged(source.folder):
        raise UserError(
            f"{source.name} has an adapter already, so the run's would fit no stored model. Leave model.lora out, or "
            "save the model that PEFT's merge_and_unload gives, and start from that"
        )
    if source and config.model.keep_layers is not None:
        source = source.with_layers(config.model.keep_layers)
        report(f"Keeping the layers {', '.join(map(str, source.kept_layers or ()))} of {source.name}")
    config = _with_architecture(config, source)
    with origin.seeded(config.engine.seed), ThreadPoolExecutor(1) as pool:
        digest = _digest_later(origin.weight_files(source), pool) if source else None
        data, model = setup.begin(config, source, folder, report)
        if source and config.model.lora:
            lora.begin(model, Lora(**config.model.lora.model_dump()), source, folder.template)
    config = _settle_steps(data)
    notes = Notes(
        config.flat(), data.fingerprints, digest.result() if digest else None, digest_template(folder.template)
    )
    return Planned(
        RunPlan(
            config, replace(notes, learned=data.task.learned_keys(), source_name=source.hub_name if source else None)
        ),
        data,
        model,
    )


def _plan_the_rest(config: RunConfig, folder: RunFolder, resumption: Resumption, report: Report) -> Planned:
    check_template(folder.template, resumption.notes.template)
    then = resumption.notes
    _check_source(config, resumption)
    config = _with_architecture(config, Pretrained.find(folder.template) if config.model.init_from else None)
    resumption.check_config(config)
    data = setup.reopen(config, folder, then.fingerprints, report)
    config = _settle_steps(data)
    last, resumption = resumption, before_decay(resumption, config, folder, report)
    resumption.check_length(config, report)
    is_other_length = config.total_steps != then.config["train.steps"]
    if is_other_length and last_logged_step(folder.metrics) > resumption.step:
        outdate_records(folder)  # The steps that are taken again will have other numbers.
    if resumption is not last:
        folder.remove_checkpoints_after(resumption.step)  # or the next start would take them for this run's
    progress = resumption.notes.progress
    if is_other_length or config.train.patience != then.config.get("train.patience"):
        progress = replace(progress, ended_early=False)
    is_at_end = resumption.step == config.total_steps or progress.ended_early
    finished = is_at_end and export.exported_step(folder.model) == resumption.step
    template = then.template or digest_template(folder.template)
    notes = replace(resumption.notes, config=config.flat(), template=template, progress=progress)
    return Planned(RunPlan(config, notes, resumption.step, finished), data)


def _digest_later(files: list[Path], pool: ThreadPoolExecutor) -> Future[str]:
    return once(tuple((file, *stamp(file)) for file in files), lambda: pool.submit(digest_files, files))


def _digest(files: list[Path]) -> str:
    with ThreadPoolExecutor(1) as pool:
        return _digest_later(files, pool).result()


def _with_architecture(config: RunConfig, source: Pretrained | None) -> RunConfig:
    if source is None:
        return with_architecture(config, None)
    return with_architecture(config, source.config, task_named(config.task.name).default_seq_length(source.folder))


def _check_source(config: RunConfig, resumption: Resumption) -> None:
    """The source may be long gone. But where its folder has weights, they must be those that the run began with."""
    before, now = resumption.notes.config["model.init_from"], config.model.init_from
    began_with = resumption.notes.source_weights
    if now != before:
        if not (now and before) or digest_files(origin.weight_files(origin.find_source(now))) != began_with:
            raise resumption.refusal(config, f"model.init_from was {before} and is now {now}, which is another model")
    elif now and began_with and (files := origin.local_weight_files(now)) and _digest(files) != began_with:
        unfit = ", and the run's adapter would not fit them" if config.model.lora else ""
        raise resumption.refusal(config, f"model.init_from ({now}) holds other weights than when it began{unfit}")


def _settle_batch(config: RunConfig, devices: int, resumption: Resumption | None, report: Report) -> RunConfig:
    """A run keeps the batch that it began with, so that it can go on with any number of devices."""
    if (each := config.train.batch_size_per_device) is None:
        return config
    asked = each * devices
    rows = resumption.notes.config["train.batch_size"] if resumption else asked
    if rows != asked:
        report(f"The run keeps its {rows:,} rows a step; train.batch_size_per_device would give a new one {asked:,}")
    return config.updated({"train.batch_size": rows, "train.batch_size_per_device": None})


def _settle_steps(data: TrainingData) -> RunConfig:
    if (epochs := data.config.train.epochs) is not None:
        data.config = data.config.updated({"train.steps": data.steps_for(epochs), "train.epochs": None})
    return data.config
