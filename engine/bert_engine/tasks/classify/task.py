"""Classifies texts and pairs."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert_engine.data.batches import IGNORED, BatchShape, PackedBatch, Padded
from bert_engine.data.examples.cells import Column, as_text, in_chunks, open_columns, require_table
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.labels import Labeller, Labels, Tally
from bert_engine.data.examples.unlabelled import cells_to_predict
from bert_engine.data.files import Part, name_some
from bert_engine.metrics import Scores
from bert_engine.metrics.classes import score_classes, score_sets
from bert_engine.metrics.numbers import score_numbers
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answers, ByName, Chosen, Plain, rounded
from bert_engine.tasks.base import Row, Task, name_parts
from bert_engine.tasks.classify import targets
from bert_engine.tasks.classify.config import ClassifyConfig, Kind

_PROBLEM_TYPES: dict[Kind, str] = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "number": "regression",
}
_METRICS: dict[Kind, str] = {"single": "macro_f1", "multi": "micro_f1", "number": "pearson"}


class Classify(Task[ClassifyConfig]):
    """An example's `targets` are the ids of its labels, or its number."""

    head = "classify"
    data_keys = ("label_column", "pair_column")
    prediction_keys = ("data.pair_column", "task.kind", "task.labels", "task.threshold")
    evaluation_keys = ("data.label_column", "task.separator")

    def __post_init__(self) -> None:
        super().__post_init__()
        config, source = self.config, self.source
        self._labeller = Labeller(config.labels, Labels(source.labels, source.name), self.trains, self.report)
        self._texts = [Column(self.data, key) for key in ("text_column", "pair_column") if getattr(self.data, key)]
        several = source.problem_type == _PROBLEM_TYPES["multi"] or config.kind == "multi"
        self.kind: Kind = "multi" if several else "number" if len(source.labels) == 1 else "single"
        if not self.trains and source.problem_type == _PROBLEM_TYPES["number"] and len(source.labels) > 1:
            raise UserError(f"{source.name} gives {len(source.labels)} numbers a text; classify takes models of one")

    @property
    def labels(self) -> tuple[str, ...]:
        return ("score",) if self.kind == "number" else self._labeller.labels.names

    def learn(self, parts: Sequence[Part]) -> tuple["Classify", Examples]:
        examples, cells, class_names = self._scan(parts)
        task, declared = copy.copy(self), self.config.model_copy(update={"labels": self.config.labels or class_names})
        task.kind = targets.find_kind(cells, declared, self.report)
        if task.kind == "number":
            task.keeps_head = len(self.source.labels) == 1
            return task, _with_targets(examples, targets.read_numbers(cells))
        found, codes = task._split(cells, Labels(self.config.labels or (), ""))
        task._labeller = self._labeller.learned(found, class_names)
        task.keeps_head = task._labeller.keeps_head
        if len(task.labels) < (2 if task.kind == "single" else 1):
            raise UserError(
                f"{name_parts(parts)} has only the label {name_some(task.labels) or 'none'}, and a classifier "
                "needs two; check data.label_column"
            )
        return task, _with_targets(examples, targets.label_ids(found, codes, task._labeller))

    def read(self, parts: Sequence[Part]) -> Examples:
        examples, cells, _ = self._scan(parts)
        if self.kind == "number":
            return _with_targets(examples, targets.read_numbers(cells))
        return _with_targets(examples, targets.label_ids(*self._split(cells, self._labeller.labels), self._labeller))

    def _scan(self, parts: Sequence[Part]) -> tuple[Examples, Tally, Sequence[str] | None]:
        """Returns examples whose targets are codes of distinct cells, those cells, and any names of the data set's."""
        cells, class_names = Tally(), list[Sequence[str] | None]()
        chunks = (
            Examples(self.prepare(rows), targets=Ragged.cut(np.array([row[-1] for row in rows])))
            for rows in in_chunks(self._labelled_rows(parts, cells, class_names))
        )
        return self.join(chunks, parts), cells, next(filter(None, class_names), None)

    def _labelled_rows(self, parts: Sequence[Part], cells: Tally, named: list[Sequence[str] | None]) -> Iterator[Row]:
        label = Column(self.data, "label_column", "label", "labels")
        empty = Tally()
        for part in parts:
            found, wanted = open_columns(part, self.data, *self._texts, label)
            table = require_table(found, part)
            class_names = self._labeller.class_names(table, wanted[label.key])
            named.append(class_names)
            total = None
            for record in table.records(wanted):
                texts = [as_text(value, record, key) for value, key in zip(record.values[:-1], wanted, strict=False)]
                place = record.place
                empty.code("some" if any(map(str.strip, texts)) else "", place)
                cell = targets.spell_cell(record.values[-1], class_names, place)
                total = place if cell not in cells and targets.is_total(texts[0], cell) else None
                yield *texts, cells.code(cell, place)
            if total:
                raise UserError(f"{total}: the last row is a total, and no example; remove it")
        if empty.keys() == {""}:
            raise UserError(f"{empty[''].place}: the text is empty, as in every row; check data.text_column")
        if "" in empty:
            self.report(f"{empty[''].place}: the text is empty ({empty[''].count:,} such in all)")

    def _split(self, cells: Tally, known: Labels) -> tuple[Tally, Ragged]:
        single = self.kind == "single"
        rows = targets.split_single(cells) if single else targets.split_multi(cells, self.config.separator, known)
        return targets.tally_labels(cells, rows)

    def classes(self, examples: Examples) -> Ragged:
        return super().classes(examples) if self.kind == "number" else examples["targets"]

    def describe(self) -> str:
        if self.kind == "number":
            return "a number for each text"
        return f"{'one' if self.kind == 'single' else 'any'} of {len(self.labels):,} classes: {name_some(self.labels)}"

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        return config.with_head("classify", self.labels, _PROBLEM_TYPES[self.kind])

    def write_files(self, folder: Path, config: EncoderConfig) -> Mapping[str, Any]:
        """Left to itself, a CrossEncoder squeezes a model's only output between 0 and 1."""
        activation = "activation.Sigmoid" if self.kind == "multi" else "linear.Identity"
        return {"sentence_transformers": {"activation_fn": f"torch.nn.modules.{activation}"}}

    def _dense_targets(self, examples: Examples) -> np.ndarray:
        found = examples["targets"]
        if self.kind != "multi":
            return found.values.astype(np.int64) if self.kind == "single" else found.values[:, None]
        flags = np.zeros((examples.count, len(self.labels)), np.float32)
        flags[found.owners, found.values] = 1
        return flags

    def loss_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        own = {"targets": Padded(self._dense_targets(examples), shape.sequences, IGNORED * (self.kind == "single"))}
        return own | {"shares": Padded(np.full(examples.count, 1 / examples.count, np.float32), shape.sequences, 0)}

    def outputs(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        return batch.through(model)

    @property
    def chance_loss(self) -> float:
        return math.log(len(self.labels))

    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        logits = self.outputs(model, batch)
        if self.kind == "single":
            return F.cross_entropy(logits, batch["targets"])
        return (self._losses(logits, batch["targets"]) * batch["shares"]).sum()

    def _losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        if self.kind == "single":
            return F.cross_entropy(logits, answers, reduction="none")
        of_each = F.binary_cross_entropy_with_logits if self.kind == "multi" else F.mse_loss
        return of_each(logits, answers, reduction="none").mean(1)

    @property
    def metric(self) -> str:
        return _METRICS[self.kind]

    def score(self, examples: Examples, outputs: Tensor) -> Scores:
        logits, actual = outputs.cpu(), self._dense_targets(examples)
        if self.kind == "single":
            scores = score_classes(actual, logits.argmax(1).numpy(), self.labels)
        elif self.kind == "multi":
            scores = score_sets(actual > 0, (logits.sigmoid() > self.config.threshold).numpy(), self.labels)
        else:
            scores = score_numbers(actual[:, 0], logits[:, 0].numpy())
        loss = self._losses(logits, torch.from_numpy(actual)).double().mean().item()
        return scores._replace(metrics={"loss": loss, **scores.metrics})

    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        return cells_to_predict(part, self.data, self._texts, keep)

    def prepare(self, rows: Sequence[Row]) -> Examples:
        return self.framer.frame_texts(*([row[text] for row in rows] for text in range(len(self._texts))))

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        if self.kind == "number":
            return {"score": rounded(outputs[:, 0])}
        chances = ByName(self.labels, rounded(outputs.softmax(1) if self.kind == "single" else outputs.sigmoid()))
        if self.kind == "single":
            best = Chosen(self.labels, outputs.argmax(1).numpy())
            return {"label": best, "score": chances.values.max(1), "probabilities": chances}
        above = (chances.values > self.config.threshold).tolist()
        chosen = [list(itertools.compress(self.labels, row)) for row in above]
        return {"labels": Plain(chosen, [""]), "probabilities": chances}


def _with_targets(examples: Examples, of_cells: Ragged) -> Examples:
    return Examples(examples, targets=of_cells.take(examples["targets"].values))


TASK = Classify
