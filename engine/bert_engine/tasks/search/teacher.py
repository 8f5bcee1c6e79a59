"""A cross-encoder as a teacher. Its scores are its logits, whatever activation it would apply to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_engine.data.search.rows import QueryRow
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import LoadedModel, Task


def load_teacher(task: Task[Any], name: str) -> LoadedModel:
    teacher = task.load_other("task.teacher", name, {"task.name": "rerank"})
    if (outputs := teacher.outputs(teacher.task.prepare([("a", "b")])).shape[1]) != 1:
        raise UserError(f"task.teacher must be a cross-encoder with one output; {name} has {outputs}")
    return teacher


def teacher_scores(teacher: LoadedModel, rows: Sequence[QueryRow]) -> np.ndarray:
    """Returns one for each document of each row, end to end."""
    pairs = [(row.query, document) for row in rows for document in row.documents]
    return teacher.outputs(teacher.task.prepare(pairs))[:, 0].cpu().numpy()
