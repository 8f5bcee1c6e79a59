"""Another model labels the rows, once. Its probabilities are the targets of training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Row, Task
from bert_engine.tasks.classify.config import ClassifyConfig, Kind
from bert_engine.tasks.classify.targets import as_targets


class Teacher:
    """It reads the texts with its own tokenizer, length and windows."""

    def __init__(self, student: Task[ClassifyConfig], name: str, texts: int) -> None:
        config = student.config
        renamed = {"task.labels": config.labels} if config.labels else {}
        self._model = student.load_other("task.teacher", name, {"task.name": "classify", **renamed})
        task: Any = self._model.task.with_texts(texts)
        self._task = task
        self.kind: Kind = task.kind
        self.labels: tuple[str, ...] = task.labels
        self.given_order: tuple[str, ...] = task.given_order  # that of the integers in its data
        if config.kind not in ("auto", self.kind):
            raise UserError(f"task.kind is {config.kind}, but that of task.teacher is {self.kind}; leave task.kind out")
        if config.labels and self.kind != "number" and len(config.labels) != len(self.labels):
            raise UserError(
                f"task.labels must name each of the {len(self.labels):,} classes of task.teacher; "
                f"got {len(config.labels):,}"
            )

    def targets(self, rows: Sequence[Row], labels: Sequence[str]) -> np.ndarray:
        """Returns for each row the probability of each of `labels`, or its number.

        The teacher's thresholds are moved to 0.5, so that the student learns its decisions.
        """
        logits = self._model.outputs(self._task.prepare(rows)).cpu()
        if self.kind == "number":
            return self._task.objective.in_user_units(logits).numpy().astype(np.float32)[:, None]
        places = {name: place for place, name in enumerate(self.labels)}  # A student's own head may have another order.
        logits = self._task.decisions.centred(logits)
        chances = logits.softmax(1) if self.kind == "single" else logits.sigmoid()
        return chances.numpy()[:, [places[name] for name in labels]]


def labelled_by_teacher(examples: Examples, kind: Kind) -> Examples:
    """Gives examples without a label the teacher's answer, to be split and scored by."""
    taught = examples["taught"].values
    answers = Examples(targets=Ragged.cut(taught[:, 0])) if kind == "number" else as_targets(taught, kind, soft=False)
    return Examples(examples, **answers)
