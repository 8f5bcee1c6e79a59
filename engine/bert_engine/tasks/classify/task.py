"""Classifies texts and pairs."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from bert_engine.data.batches import BatchShape, PackedBatch, Padded
from bert_engine.data.config import DataConfig
from bert_engine.data.examples.balance import class_weights, describe_counts
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.labels import Labeller, Labels, Tally
from bert_engine.data.examples.unlabelled import cells_to_predict
from bert_engine.data.files import Part, name_some
from bert_engine.metrics import Scores
from bert_engine.metrics.mistakes import Analysis
from bert_engine.metrics.numbers import score_numbers
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answers
from bert_engine.tasks.base import TABLE_KEYS, Row, Task, name_parts
from bert_engine.tasks.classify import mistakes, windows
from bert_engine.tasks.classify.config import ClassifyConfig, Kind
from bert_engine.tasks.classify.decisions import Decisions, reordered
from bert_engine.tasks.classify.learning import LabelledFiles
from bert_engine.tasks.classify.objective import Objective, soft_targets
from bert_engine.tasks.classify.rows import second_texts, text_columns
from bert_engine.tasks.classify.teaching import Teacher
from bert_engine.tasks.scale import Scale, has_bias

_PROBLEM_TYPES: dict[Kind, str] = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "number": "regression",
}
_METRICS: dict[Kind, str] = {"single": "macro_f1", "multi": "micro_f1", "number": "pearson"}


class Classify(Task[ClassifyConfig]):
    """An example's `targets` are the ids of its labels, or its number.

    It may have `weights` and `soft` targets too, and those of a teacher under `taught`, which only training uses.
    """

    head = "classify"
    data_keys = (*TABLE_KEYS, "pair_column", "weight_column", "skip_labels")
    prediction_keys = (
        *("data.pair_column", "data.ignore_columns"),
        *("task.kind", "task.labels", "task.threshold", "task.long_texts"),
    )
    evaluation_keys = ("data.label_column", "data.skip_labels", "task.separator")

    def __post_init__(self) -> None:
        super().__post_init__()
        config, source = self.config, self.source
        self._labeller = Labeller(config.labels, Labels(source.labels, source.name), self.trains, self.report)
        self._teacher: Teacher | None = None  # while the data is read
        own: Kind = "multi" if source.problem_type == _PROBLEM_TYPES["multi"] else "single"
        own = "number" if own == "single" and len(source.labels) == 1 else own
        self._settle(own if config.kind == "auto" else config.kind, Scale.read(source.folder))
        if self.trains:
            return
        if len(source.labels) > 1 and _PROBLEM_TYPES["number"] in (source.problem_type, _PROBLEM_TYPES[self.kind]):
            raise UserError(f"{source.name} gives {len(source.labels)} numbers a text; classify takes models of one")
        if self.kind == "single" and len(source.labels) == 1:
            raise UserError(f"{source.name} gives one number a text, and so has no classes; leave task.kind out")
        self.decisions.check()

    def _settle(self, kind: Kind, scale: Scale) -> None:
        self.kind, self.labels = kind, ("score",) if kind == "number" else self._labeller.labels.names
        self.objective = Objective(kind, len(self.labels), scale if kind == "number" else Scale())
        order = self.given_order if isinstance(self.data, DataConfig) else self.labels  # model/ has the head's order.
        threshold = reordered(self.config.threshold, order, self.labels, kind == "multi")
        self.decisions = Decisions(self.labels, kind == "multi", threshold)

    @property
    def given_order(self) -> tuple[str, ...]:
        """The labels as the keys list them, which a head that was kept may not."""
        columns = self.data.label_column
        names = self.config.labels or (columns if isinstance(columns, tuple) else ())
        return names if set(names) == set(self.labels) else self.labels

    def idle_keys(self) -> dict[str, str]:
        idle, why = super().idle_keys() | self._labeller.idle_keys(), f"where the labels are of task.kind={self.kind}"
        idle |= {} if self.kind == "multi" else {"task.separator": why}
        idle |= {} if self.decisions.names else {"task.threshold": f"{why}, unless there are two classes"}
        return idle | (dict.fromkeys(("task.labels", "task.class_weights"), why) if self.kind == "number" else {})

    def learned_keys(self) -> dict[str, Any]:
        threshold = self.decisions.threshold
        return {"task.threshold": 0.5 if threshold == "auto" else threshold}  # until a validation has tuned it

    def learn(self, parts: Sequence[Part]) -> tuple["Classify", Examples]:
        task, config, labeller = copy.copy(self), self.config, self._labeller
        kind = None if config.kind == "auto" else config.kind
        if config.teacher:
            task._teacher = teacher = Teacher(self, config.teacher, len(text_columns(self.data)))
            head, kind = Labels(self.source.labels, self.source.name), teacher.kind
            labeller = Labeller(teacher.given_order, head, True, self.report).learned(Tally(), None)
        files = LabelledFiles(self, parts, labeller, kind, task._teacher, trains=True)
        task._labeller = files.labeller
        task._settle(files.kind, Scale())
        task.keeps_head = len(self.source.labels) == 1 if files.kind == "number" else files.labeller.keeps_head
        if len(task.labels) < (2 if task.kind == "single" else 1):
            raise UserError(
                f"{name_parts(parts)} has only the label {name_some(task.labels) or 'none'}, and a classifier "
                "needs two; check data.label_column, or name the classes as task.labels"
            )
        task.decisions.check()
        self.report(files.describe(examples := files.examples()))
        return task, examples

    def read(self, parts: Sequence[Part]) -> Examples:
        files = LabelledFiles(self, parts, self._labeller, self.kind, self._teacher, trains=False)
        return files.examples().without("taught")

    def classes(self, examples: Examples) -> Ragged:
        return super().classes(examples) if self.kind == "number" else examples["targets"]

    @property
    def has_one_class_a_row(self) -> bool:
        return self.kind == "single"

    def fitted(self, train: Examples) -> "Classify":
        task, given, soft = copy.copy(self), self.config.class_weights, soft_targets(train)
        task._teacher = None
        if self.kind == "number" and self.trains:
            scale = Scale.of(_numbers(train), centred=has_bias(self.source.folder))
            task.objective = replace(self.objective, scale=scale)
        elif given is not None:
            hard = np.bincount(train["targets"].values, minlength=len(self.labels))
            counts, order = hard if soft is None else soft.sum(0), self.given_order
            weights = class_weights(given, counts, order, self.labels, train.count if self.kind == "multi" else None)
            task.objective = replace(self.objective, class_weights=weights)
            self.report(f"Class weights: {describe_counts(self.labels, weights, '.3g')}")
        return task

    def describe(self) -> str:
        if self.kind == "number":
            return "a number for each text"
        return f"{'one' if self.kind == 'single' else 'any'} of {len(self.labels):,} classes: {name_some(self.labels)}"

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        return config.with_head("classify", self.labels, _PROBLEM_TYPES[self.kind])

    def complete(self, model: Any, hidden: int) -> nn.Module:
        if self.objective.scale != Scale() and (self.keeps_head or not self.trains):
            self.objective.scale.unfold(model.classifier)
        return model

    def fit_kept_head(self, model: Any, sample: Examples, outputs_of: Callable[[Any], Tensor]) -> None:
        if self.kind == "number":
            outputs = outputs_of(sample)[:, 0].numpy()
            self.objective.scale.fit(model.classifier, outputs, _numbers(sample), self.source.name, self.report)

    def write_files(self, folder: Path, config: EncoderConfig) -> Mapping[str, Any]:
        """Left to itself, a CrossEncoder squeezes a model's only output between 0 and 1."""
        if self.kind == "number":
            self.objective.scale.write(folder)
        activation = "activation.Sigmoid" if self.kind == "multi" else "linear.Identity"
        return {"sentence_transformers": {"activation_fn": f"torch.nn.modules.{activation}"}}

    @classmethod
    def finished(cls, template: Path, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return Scale.read(template).folded(state)

    def loss_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        return {**self.objective.tensors(examples, shape), **self.output_tensors(examples, shape)}

    def output_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        return {"owners": windows.owners(examples, shape)} if self.config.long_texts == "windows" else {}

    def weight(self, examples: Examples) -> np.ndarray:
        return self.objective.weight(examples)

    def outputs(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        """Returns logits, which for a number are in standard units."""
        return self._logits(model, batch)[: batch.shape.examples]

    def _logits(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        logits = batch.through(model)
        return windows.pooled(logits, batch["owners"], self.kind == "number") if "owners" in batch else logits

    @property
    def chance_loss(self) -> float:
        return math.log(len(self.labels))

    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        return self.objective.loss(self._logits(model, batch), batch)

    @property
    def metric(self) -> str:
        return _METRICS[self.kind]

    def source_competes(self, metrics: Mapping[str, float]) -> bool:
        """A correlation is blind to units, so a source of numbers must also do better than their mean."""
        return self.keeps_head and (self.kind != "number" or metrics["loss"] < 1)

    def score(self, examples: Examples, outputs: Tensor) -> Scores:
        logits, objective = outputs.cpu(), self.objective
        actual = objective.hard_targets(examples)
        if self.kind == "number":
            scores = score_numbers(actual, objective.in_user_units(logits).numpy())
        else:
            scores = self.decisions.score(logits, actual)
        return scores._replace(
            metrics={"loss": objective.validation_loss(examples, logits), **scores.metrics}, outputs=logits
        )

    def analyse(self, examples: Examples, outputs: Tensor) -> Analysis:
        actual = self.objective.hard_targets(examples)
        if self.kind == "number":
            return mistakes.of_numbers(examples, actual, self.objective.in_user_units(outputs).numpy())
        return mistakes.of_classes(examples, actual, outputs, self.decisions)

    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        refused = {} if self.data.pair_column else second_texts(self.data.text_column)
        return cells_to_predict(part, self.data, text_columns(self.data), keep, refused=refused)

    def prepare(self, rows: Sequence[Row]) -> Examples:
        columns = [[row[text] for row in rows] for text in range(2 if self.data.pair_column else 1)]
        if self.config.long_texts == "windows":
            return windows.in_windows(self.framer, columns)
        return self.framer.frame_texts(*columns)

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        if self.kind != "number":
            return self.decisions.answers(outputs)
        digits = 7 - min(0, math.floor(math.log10(self.objective.scale.std)))
        return {"score": self.objective.in_user_units(outputs).numpy().round(digits)}


def _numbers(examples: Examples) -> np.ndarray:
    """Returns what a regression is trained on."""
    soft = soft_targets(examples)
    return examples["targets"].values if soft is None else soft[:, 0]


TASK = Classify
