"""Opens a run's data and makes its model: for a new run, and from the template of one that has begun."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bert_engine.config.run import RunConfig
from bert_engine.data.fingerprints import Fingerprints
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.models.build import build_model
from bert_engine.models.huggingface import hf_config
from bert_engine.models.huggingface.folders import CONFIG_FILE, TORCH_FILE, WEIGHTS_FILE
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.errors import Report
from bert_engine.tasks.base import Task
from bert_engine.training import export, origin
from bert_engine.training.checkpoints.weights import save_tensors
from bert_engine.training.datasets.base import Opening, TrainingData
from bert_engine.training.datasets.corpus import CorpusData
from bert_engine.training.datasets.examples import ExampleData
from bert_engine.training.folder import RunFolder
from bert_engine.training.reuse import once


def begin(
    config: RunConfig, source: Pretrained | None, folder: RunFolder, report: Report
) -> tuple[TrainingData, nn.Module]:
    """Reads the data, makes the model from torch's CPU generator, and writes the template. The first process calls it.

    The template comes last, so that a refusal leaves no run behind.
    """
    tokenizer = _tokenizer(config, source) if source else None
    data = _open(Opening(config, folder.path, source, tokenizer, None, report))
    task, carried = data.task, dict[str, Tensor]()
    if source:
        described = task.with_head(origin.continued(config, source.config, task.tokenizer))
        if task.source.labels:
            fate = "the same labels, so it is kept" if task.keeps_head else "other labels, so it is replaced"
            report(f"The head of {source.name} has {fate}")
        model, carried = origin.take_weights(source, described, report, task.keeps_head)
    else:
        model = build_model(task.with_head(origin.from_scratch(config, task.tokenizer)))
        data.initialize(model)
    model = task.complete(model, model.config.layer.hidden_size)
    if task.keeps_head:
        data.fit_kept_head(model)
    data.keep()
    with folder.new_template() as template:
        _write_template(template, task, model, source.settings if source else {})
        export.carry(template, carried)
    return data, model


def reopen(config: RunConfig, folder: RunFolder, fingerprints: Fingerprints, report: Report) -> TrainingData:
    """Needs no source model, and refuses other data than `fingerprints` tell of. The first process calls it first."""
    data = _open(Opening(config, folder.path, Pretrained.find(folder.template), None, fingerprints, report))
    data.keep()
    return data


def empty_model(data: TrainingData, folder: RunFolder) -> nn.Module:
    """Returns the model that the template describes, for the weights of a checkpoint or of the first process."""
    described = data.task.with_head(origin.continued(data.config, Pretrained.find(folder.template).config))
    return data.task.complete(build_model(described, initialize=False), described.layer.hidden_size)


def _tokenizer(config: RunConfig, source: Pretrained) -> Tokenizer:
    key = ("tokenizer", source.folder, config.data.tokenizer, _pretrains(config), config.model.lora is None)
    return once(key, lambda: origin.check_tokenizer(config, source, _pretrains(config)))


def _pretrains(config: RunConfig) -> bool:
    return config.task.name == "masked_lm"


def _open(opening: Opening) -> TrainingData:
    return CorpusData(opening) if _pretrains(opening.config) else ExampleData(opening)


def _write_template(template: Path, task: Task[Any], model: Any, inherited: Mapping[str, Any]) -> None:
    own = task.write_files(template, model.config)
    settings = {**hf_config.to_json(model.config, inherited), **own}
    (template / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")
    task.tokenizer.save(template, task.saved_length(model.config))
    # The modules beyond the head are built from their files, where none of the source's may lie beside the trained one.
    for name, weights in task.export(template, model.state_dict()).items():
        if name != WEIGHTS_FILE:
            save_tensors(weights, template / name)
            (template / name).with_name(TORCH_FILE).unlink(missing_ok=True)
