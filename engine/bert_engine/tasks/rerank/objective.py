"""A reranker's losses: which suit a data set, and how much each example adds to their means."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bert_engine.data.batches import BatchShape, Padded
from bert_engine.data.examples.examples import Examples, Ragged, runs
from bert_engine.data.search.rows import Signal
from bert_engine.losses.bce import bce
from bert_engine.losses.kl import kl
from bert_engine.losses.lists import Loss
from bert_engine.losses.listwise import listwise
from bert_engine.losses.margin_mse import margin_mse
from bert_engine.losses.mse import mse
from bert_engine.tasks.search.lists import Tensors, list_tensors, loss_column, of_members, targets_of
from bert_engine.tasks.search.sets import DataSet, Fitting

_EXAMPLES_AT_ONCE = 256


class _Mean(NamedTuple):
    loss: Loss
    items: Callable[[np.ndarray], np.ndarray]  # that it is a mean over, from the number of an example's documents


_LOSSES: Mapping[str, _Mean] = {
    "bce": _Mean(bce, np.asarray),
    "mse": _Mean(mse, np.asarray),
    "margin_mse": _Mean(margin_mse, lambda counts: counts - 1),
    "listwise": _Mean(listwise, np.ones_like),
    "kl": _Mean(kl, np.ones_like),
}


def fitting(found: DataSet) -> Fitting:
    labels = found.examples["labels"].values
    are_chances = bool(((labels >= 0) & (labels <= 1)).all())
    return {
        Signal.POSITIVES: ("listwise", "bce"),
        Signal.TAUGHT: ("listwise", "bce", "mse", "margin_mse", "kl"),
        Signal.MARGINS: ("margin_mse", "listwise", "kl"),
        Signal.SCORED: ("mse", "listwise", "bce", "margin_mse", "kl"),
        Signal.BINARY: ("bce", "listwise", "mse"),
        Signal.LABELLED: ("bce", "mse", "listwise") if are_chances else ("mse", "listwise"),
        Signal.BOTH: ("bce", "listwise") if are_chances else ("listwise",),
    }


def arranged(found: DataSet) -> DataSet:
    """For the listwise loss, the labelled pairs of each query become one example."""
    if found.loss != "listwise" or found.signal not in (Signal.BINARY, Signal.LABELLED, Signal.BOTH):
        return found
    texts = found.examples["texts"]
    queries, counts = np.unique(texts.values[texts.offsets[:-1]], return_counts=True)
    ordered = found.examples.take(np.argsort(texts.values[texts.offsets[:-1]], kind="stable"))
    examples = Examples({name: column.grouped(counts) for name, column in ordered.items()})
    labels, documents = examples["labels"], np.delete(ordered["texts"].values, ordered["texts"].offsets[:-1])
    examples["texts"] = Ragged.cut(np.insert(documents, labels.offsets[:-1], queries), labels.lengths + 1)
    if found.signal == Signal.LABELLED and labels.values.min() < 0:  # Grades have no share then; logits do.
        examples["scores"] = labels
    return found._replace(examples=examples)


def squared_targets(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Returns which documents are learned by the squared error, and the number that each of those is to get."""
    if loss_column("mse") not in examples:
        return np.zeros(0, int), np.zeros(0)
    labels, scores = examples["labels"], examples["scores"]
    chosen = np.flatnonzero(examples[loss_column("mse")].values[labels.owners])
    return chosen, np.where(np.isnan(scores.values), labels.values, scores.values)[chosen]


def loss_tensors(examples: Mapping[str, Ragged], shape: BatchShape) -> dict[str, Padded]:
    return list_tensors(examples, shape, skipped=0)


def weights(examples: Examples) -> np.ndarray:
    counts = examples["labels"].lengths
    present = {name: mean for name, mean in _LOSSES.items() if loss_column(name) in examples}
    return np.sum([mean.items(counts) * examples[loss_column(name)].values for name, mean in present.items()], 0)


def loss(logits: Tensor, tensors: Tensors) -> Tensor:
    """A run with several losses computes them all and weighs those of other sets by 0, so one graph serves all."""
    with torch.autocast(logits.device.type, enabled=False):
        scores, targets = of_members(logits, tensors["members"])[..., 0], targets_of(tensors)
        present = (name for name in _LOSSES if loss_column(name) in tensors)
        first, *others = (_LOSSES[name].loss(scores, targets) * tensors[loss_column(name)][0] for name in present)
        return sum(others, first)


def mean_loss(examples: Examples, logits: Tensor) -> float:
    """Takes logits on the host."""
    targets, sequences, items, total = examples.without("ids", "types"), examples["lengths"], weights(examples), 0.0
    lengths = sequences.lengths
    for rows in np.array_split(np.arange(examples.count), -(-examples.count // _EXAMPLES_AT_ONCE)):
        own = runs(sequences.offsets[rows], lengths[rows])
        padded = loss_tensors(targets.take(rows), BatchShape(len(rows), len(own), 0, 0))
        tensors = {name: torch.from_numpy(one.values) for name, one in padded.items()}
        total += loss(logits[own], tensors).item() * items[rows].sum()
    return float(total / (items.sum() or 1))
