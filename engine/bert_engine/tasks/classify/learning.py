"""Reads labelled files for a classifier, in one pass that tokenizes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_engine.data.examples.balance import describe_counts
from bert_engine.data.examples.chunks import chunked
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.labels import Labeller, Labels
from bert_engine.data.examples.reading import Reader
from bert_engine.data.files import Part
from bert_engine.tasks.base import Task, name_parts
from bert_engine.tasks.classify.config import Kind
from bert_engine.tasks.classify.rows import UNLABELLED, LabelledRow, LabelledRows, describe_rows
from bert_engine.tasks.classify.targets import LabelColumn
from bert_engine.tasks.classify.teaching import Teacher, labelled_by_teacher


class LabelledFiles:
    """Unless it `trains` without a teacher, the labels are those of `labeller`. `kind` is None where it is open."""

    def __init__(
        self,
        task: Task[Any],
        parts: Sequence[Part],
        labeller: Labeller,
        kind: Kind | None,
        teacher: Teacher | None,
        trains: bool,
    ) -> None:
        self._task, self._parts, self._teacher, self._names = task, parts, teacher, labeller.labels.names
        reader, learns = Reader(task.data, task.report, trains), trains and not teacher
        rows = LabelledRows(reader, labeller, task.config)
        chunks = list(map(self._tokenize, chunked(rows.read(parts))))
        known = Labels(task.config.labels or rows.class_names or (), "") if learns else labeller.labels
        self._column = column = LabelColumn(rows.cells, task.config, known, kind, reader)
        reader.finish()
        self._coded = task.join(() if column.is_empty and not teacher else chunks, parts)
        self.kind, self.labeller = column.kind, labeller
        if learns and column.kind != "number":
            self.labeller = labeller.learned(column.labels, rows.class_names or column.names)

    def examples(self) -> Examples:
        if not self._teacher:
            return self._column.give_targets(self._coded, self.labeller)
        lacks = self._coded["targets"].values == UNLABELLED
        own, others = (self._coded.take(np.flatnonzero(rows)) for rows in (~lacks, lacks))
        own = self._column.give_targets(own, self.labeller).without("soft")
        self._task.report(
            f"{name_parts(self._parts)}: validation goes by the labels of {own.count:,} rows, and by the teacher's "
            f"answer for the {others.count:,} that have none"
        )
        return Examples.join([own, labelled_by_teacher(others, self.kind)])

    def describe(self, examples: Examples) -> str:
        targets, names = examples["targets"].values, self.labeller.labels.names
        if self.kind == "number":
            return f"Labels: numbers from {targets.min():g} to {targets.max():g}, with a mean of {targets.mean():g}"
        what = "one class a row" if self.kind == "single" else "any number of classes a row"
        what = "the teacher's probabilities" if self._teacher else "soft targets" if "soft" in examples else what
        counts = describe_counts(names, np.bincount(targets, minlength=len(names)))
        return f"Labels: {what} (task.kind={self.kind}). Rows of each: {counts}"

    def _tokenize(self, rows: Sequence[LabelledRow]) -> Examples:
        examples = Examples(self._task.prepare(rows), **describe_rows(rows, bool(self._task.data.weight_column)))
        if self._teacher:
            examples["taught"] = Ragged.cut(self._teacher.targets(rows, self._names))
        return examples
