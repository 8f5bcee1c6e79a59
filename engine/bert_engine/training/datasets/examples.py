"""Any `Problem` as a run's task."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.config.run import C
from bert_engine.data.examples.packing import Packed, Sizes, exact_shape
from bert_engine.data.examples.sampling import Order
from bert_engine.data.fingerprints import Fingerprints
from bert_engine.data.inputs import find_inputs
from bert_engine.data.tokenizers import Tokenizer, load_tokenizer
from bert_engine.models.build import build_model
from bert_engine.models.config import EncoderConfig
from bert_engine.models.huggingface import hf_config, hf_weights
from bert_engine.models.huggingface.pretrained import CONFIG_FILE, WEIGHTS_FILE, Pretrained
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Problem, Start
from bert_engine.training import export, origin
from bert_engine.training.datasets.base import Report, Scores, Task, WeightFiles
from bert_engine.training.datasets.splits import Cache, Data, read_data
from bert_engine.training.folder import RunFolder
from bert_engine.training.steps import Step, Validator

_VALIDATION_BATCHES = 4  # micro-batches at once, which need less memory than one that is kept for backward


class FineTuning(Task[C]):
    problem_class: ClassVar[type[Problem[Any]]]
    counts_examples = True

    def __init__(self, config: C, problem: Problem[C], data: Data, described: EncoderConfig) -> None:
        super().__init__(config, data.fingerprints(problem))
        self.problem, self.data, self._described = problem, data, described
        self.metric = f"valid_{problem.metric}"
        self.order = Order(data.train.count, config.train.batch_size, config.engine.seed)
        self.chance_loss = math.log(max(len(described.labels), 1))
        self._weights = problem.weight(data.train)
        self._most = most = min(config.train.batch_size, config.train.micro_batch_size, data.train.count)
        # Filler is work, and only a graph repays it.
        self._shape_of = Sizes(data.train, most, config.data.seq_length) if config.train.cuda_graph else exact_shape

    @classmethod
    def default_seq_length(cls, folder: Path) -> int | None:
        return cls.problem_class.default_seq_length(folder)

    @classmethod
    def begin(
        cls, config: C, source: Pretrained | None, folder: RunFolder, report: Report
    ) -> tuple["FineTuning[C]", nn.Module]:
        inputs, tokenizer = find_inputs(config.data, [config.output]), _tokenizer(config, source)
        problem = cls.problem_class(config, tokenizer, cls.start_from(source), report, learns=True)
        data = read_data(problem, inputs)
        carried: Mapping[str, Tensor] = {}
        if source:
            described = problem.with_head(origin.continued(config, source.config, tokenizer))
            if problem.start.labels:
                fate = "the same labels, so it is kept" if problem.keeps_head else "other labels, so it is replaced"
                report(f"The head of {source.name} has {fate}")
            model, carried = origin.take_weights(source, described, report, problem.keeps_head)
        else:
            described = problem.with_head(origin.from_scratch(config, tokenizer))
            model = build_model(described)
        task, model = cls(config, problem, data, described), problem.complete(model, described.layer.hidden_size)
        Cache(config, inputs, task.fingerprints).save(data)
        with folder.new_template() as template:
            task._write_template(template, source.settings if source else {})
            export.carry(template, carried)
        return task, model

    @classmethod
    def reopen(cls, config: C, folder: RunFolder, fingerprints: Fingerprints, report: Report) -> "FineTuning[C]":
        template, inputs = Pretrained.find(folder.template), find_inputs(config.data, [config.output])
        cache, tokenizer = Cache(config, inputs, fingerprints), load_tokenizer(folder.template, masked_lm=False)
        cached = cache.load()
        problem = cls.problem_class(config, tokenizer, cls.start_from(template), report, learns=cached is None)
        described = origin.continued(config, template.config)
        task = cls(config, problem, cached or read_data(problem, inputs), described)
        if task.fingerprints.text != fingerprints.text or problem.with_head(described).labels != described.labels:
            raise UserError(
                f"the examples of data.train or data.valid have changed since the run in {folder.path} began; "
                "put the files back as they were, or choose another output"
            )
        if cached is None:
            cache.save(task.data)
        task.fingerprints = fingerprints
        return task

    @classmethod
    def start_from(cls, source: Pretrained | None) -> Start:
        if source is None:
            return Start("the new model")
        has = source.config
        head = (has.labels, has.problem_type) if has.head == cls.problem_class.head else ((), None)
        return Start(source.name, source.folder, *head)

    def _write_template(self, template: Path, settings: Mapping[str, Any]) -> None:
        own = self.problem.write_files(template, self._described)
        settings = {**hf_config.to_json(self._described, settings), **own}
        (template / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")
        # Tags are found in windows, however long the text. Otherwise transformers should cut a text where we do.
        length = self._described.max_length if self._described.head == "tag" else self.config.data.seq_length
        self.problem.tokenizer.save(template, length)

    def new_model(self) -> nn.Module:
        return self.problem.complete(build_model(self._described), self._described.layer.hidden_size)

    @classmethod
    def export(cls, template: Path, state: Mapping[str, Tensor]) -> WeightFiles:
        return {WEIGHTS_FILE: hf_weights.as_hugging_face(state, Pretrained.find(template).config)}

    def steps_for(self, epochs: float) -> int:
        return math.ceil(round(epochs * self.order.steps_per_epoch, 6))

    def rows(self, step: int) -> int:
        return self.order.size(step)

    def batch(self, step: int, rows: range) -> Packed:
        of_step = self.order.rows(step)
        own = of_step[rows.start : rows.stop]
        examples = self.data.train.take(own)
        share = self._weights[own].sum() / max(self._weights[of_step].sum(), 1)
        return replace(self.problem.pack_for_loss(examples, self._shape_of(examples)), share=float(share))

    def train(self, step: Step) -> None:
        for batch in step:
            step.learn(self.problem.loss, batch, share=batch.share)

    def validate(self, validator: Validator) -> Scores:
        problem, valid = self.problem, self.data.valid
        own = validator.map(
            problem.outputs,
            valid.count,
            lambda rows: problem.pack_for_outputs(valid.take(np.asarray(rows))),
            _VALIDATION_BATCHES * self._most,
        )
        gathered = validator.world.gather([part.cpu().numpy() for part in own])
        outputs = torch.from_numpy(np.concatenate([part for parts in gathered for part in parts]))
        metrics, details = problem.score(valid, outputs.to(validator.device))
        return Scores({f"valid_{name}": value for name, value in metrics.items()}, details)

    def describe_length(self) -> str:
        steps, rows = self.config.total_steps, self.order.size(0)
        return f"{steps:,} steps of {rows:,} examples, {steps / self.order.steps_per_epoch:,.2f} epochs"

    def opening_lines(self) -> Iterable[str]:
        yield f"Learning {self.problem.describe()}"


def _tokenizer(config: C, source: Pretrained | None) -> Tokenizer:
    if source:
        return origin.check_tokenizer(config, source, masked_lm=False)
    if config.data.tokenizer is None:
        raise UserError(
            "fine-tuning needs a model: name one as model.init_from, such as answerdotai/ModernBERT-base or the folder "
            "of a run. To start from random weights, name only data.tokenizer"
        )
    return load_tokenizer(config.data.tokenizer, masked_lm=False)
