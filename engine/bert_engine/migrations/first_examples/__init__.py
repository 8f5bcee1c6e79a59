"""Reads and splits labelled files by the rules of release 2, for a run whose fingerprints are of version 1.

Such a run has its labels in its template, and its fingerprint tells whether the examples are the ones it began with.
So these readers learn nothing, and need not explain a fault.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bert_engine.data.examples.examples import Examples
from bert_engine.data.examples.holdout import hold_out
from bert_engine.data.files import Part
from bert_engine.migrations.first_examples import classify, embed, tag

_READERS: dict[str, Any] = {"classify": classify, "tag": tag, "embed": embed}
_DATA_KEYS = (
    *("train", "valid", "weights", "text_column", "pair_column", "label_column", "documents", "quoting"),
    *("vocab_size", "vocab_type", "seq_length", "mask_ratio", "valid_mask_ratio", "whole_word_mask", "cache"),
)


def cache_keys(sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns those keys of a config by which release 2 named its cached examples."""
    task_keys = ("name", *_READERS[sections["task"]["name"]].TASK_KEYS)
    return {
        name: {key: sections[name][key] for key in keys} for name, keys in (("task", task_keys), ("data", _DATA_KEYS))
    }


def read_splits(
    task: Any, train_parts: Sequence[Part], valid_parts: Sequence[Part]
) -> tuple[Examples, Examples] | None:
    """Returns None if the files no longer fit the run's labels. Copies of a row may be on both sides."""
    reader = _READERS[task.config.name]
    try:
        train = _joined(reader.read(task, train_parts, trains=True))
        if valid_parts:
            return train, _joined(reader.read(task, valid_parts, trains=False))
    except LookupError:
        return None
    held = hold_out(reader.classes(task, train))
    return train.take(np.flatnonzero(~held)), train.take(np.flatnonzero(held))


def best_metric(task: Any) -> str | None:
    """Returns the metric that release 2 chose the best model by, where today's is another."""
    return "accuracy" if task.source.problem_type == "single_label_classification" else None


def _joined(chunks: list[Examples]) -> Examples:
    examples = Examples.join(chunks)
    del examples["cut"]
    return examples
