"""Classifies texts and pairs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert_engine.data.examples.cells import Column, as_text, cells_to_predict, in_chunks, open_columns, require_table
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.labels import Labeller, Labels, Tally
from bert_engine.data.examples.packing import IGNORED, Packed, Section, Shape
from bert_engine.data.files import Part, name_some
from bert_engine.metrics import classes as metrics
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Problem, Row, join_examples, name_parts, rounded
from bert_engine.tasks.classify import targets
from bert_engine.tasks.classify.config import Config, Kind
from bert_engine.training.datasets.base import Scores

_PROBLEM_TYPES: dict[Kind, str] = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "number": "regression",
}
_METRICS: dict[Kind, str] = {"single": "accuracy", "multi": "micro_f1", "number": "pearson"}


class Classify(Problem[Config]):
    """An example's `targets` are the ids of its labels, or its number."""

    head = "classify"

    def __post_init__(self) -> None:
        super().__post_init__()
        config, start = self.config, self.start
        self._labeller = Labeller(config.task.labels, Labels(start.labels, start.name), self.learns, self.report)
        self._class_names: Sequence[str] | None = None
        self._texts = [Column(config.data, key) for key in ("text_column", "pair_column") if getattr(config.data, key)]
        several = start.problem_type == _PROBLEM_TYPES["multi"] or config.task.kind == "multi"
        self.kind: Kind = "multi" if several else "number" if len(start.labels) == 1 else "single"
        if not self.learns and start.problem_type == _PROBLEM_TYPES["number"] and len(start.labels) > 1:
            raise UserError(f"{start.name} gives {len(start.labels)} numbers for a text; classify takes models of one")

    @property
    def labels(self) -> tuple[str, ...]:
        return ("score",) if self.kind == "number" else self._labeller.labels.names

    def read_examples(self, parts: Sequence[Part]) -> Examples:
        cells = Tally()
        chunks = (
            Examples(self.prepare(rows), targets=Ragged.cut(np.array([row[-1] for row in rows])))
            for rows in in_chunks(self._labelled_rows(parts, cells))
        )
        examples = join_examples(chunks, parts)
        return Examples(examples, targets=self._read_cells(cells, parts).take(examples["targets"].values))

    def _labelled_rows(self, parts: Sequence[Part], cells: Tally) -> Iterator[Row]:
        label = Column(self.config.data, "label_column", "label", "labels")
        empty = Tally()
        for part in parts:
            found, wanted = open_columns(part, self.config.data, *self._texts, label)
            table = require_table(found, part)
            class_names = self._labeller.class_names(table, wanted[label.key])
            self._class_names = self._class_names or class_names
            total = None
            for record in table.records(wanted, strict=True):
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

    def _read_cells(self, cells: Tally, parts: Sequence[Part]) -> Ragged:
        task, labeller = self.config.task, self._labeller
        if self.learns:
            declared = task.model_copy(update={"labels": task.labels or self._class_names})
            self.kind = targets.find_kind(cells, declared, self.report)
        if self.kind == "number":
            self.keeps_head = len(self.start.labels) == 1
            return targets.read_numbers(cells)
        known = Labels(task.labels or (), "") if self.learns else labeller.labels
        rows = (
            targets.split_single(cells) if self.kind == "single" else targets.split_multi(cells, task.separator, known)
        )
        found, codes = targets.tally_labels(cells, rows)
        if self.learns:
            labeller.learn(found, self._class_names)
            self.keeps_head = labeller.keeps_head
            if len(self.labels) < (2 if self.kind == "single" else 1):
                raise UserError(
                    f"{name_parts(parts)} has only the label {name_some(self.labels) or 'none'}, and a classifier "
                    "needs two; check data.label_column"
                )
        return targets.label_ids(found, codes, labeller)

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

    def loss_sections(self, examples: Examples, shape: Shape) -> Mapping[str, Section]:
        own = {"targets": Section(self._dense_targets(examples), shape.sequences, IGNORED * (self.kind == "single"))}
        return own | {"shares": Section(np.full(examples.count, 1 / examples.count, np.float32), shape.sequences, 0)}

    def outputs(self, model: nn.Module, batch: Packed) -> Tensor:
        return batch.through(model)

    def loss(self, model: nn.Module, batch: Packed) -> Tensor:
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
            scores = metrics.score_classes(actual, logits.argmax(1).numpy(), self.labels)
        elif self.kind == "multi":
            scores = metrics.score_sets(
                actual > 0, (logits.sigmoid() > self.config.task.threshold).numpy(), self.labels
            )
        else:
            scores = metrics.score_numbers(actual[:, 0], logits[:, 0].numpy())
        loss = self._losses(logits, torch.from_numpy(actual)).double().mean().item()
        return scores._replace(metrics={"loss": loss, **scores.metrics})

    def rows_to_predict(self, part: Part) -> Iterator[Row]:
        return cells_to_predict(part, self.config.data, *self._texts)

    def prepare(self, rows: Sequence[Row]) -> Examples:
        return self.framer.frame(
            *(self.framer.encode_start([row[text] for row in rows]) for text in range(len(self._texts)))
        )

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Iterable[Mapping[str, Any]]:
        if self.kind == "number":
            yield from ({"score": value} for value in rounded(outputs[:, 0]))
            return
        chances = outputs.softmax(1) if self.kind == "single" else outputs.sigmoid()
        for row, best in zip(rounded(chances), outputs.argmax(1).tolist(), strict=True):
            by_label = dict(zip(self.labels, row, strict=True))
            if self.kind == "single":
                yield {"label": self.labels[best], "score": row[best], "probabilities": by_label}
            else:
                chosen = [label for label, chance in by_label.items() if chance > self.config.task.threshold]
                yield {"labels": chosen, "probabilities": by_label}
