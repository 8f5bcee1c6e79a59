"""Sorts what was read into data sets, and gives each the loss that can use all its columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.search.rows import Signal
from bert_engine.support.errors import UserError
from bert_engine.tasks.search.lists import loss_column

Fitting = Mapping[Signal, Sequence[str]]  # the losses that can learn from each kind of rows, the usual one first
_SIGNALS = list(Signal)


class DataSet(NamedTuple):
    name: str
    examples: Examples
    signal: Signal
    target_columns: Sequence[str]  # those that its labels and scores came from
    loss: str = ""

    @property
    def has_lists(self) -> bool:
        return bool(self.examples["labels"].lengths.max() > 1)

    def narrowed(self) -> "DataSet":
        """Returns it with the signal that its labels turn out to be. Pairs that all match are positives."""
        labels = set(np.unique(self.examples["labels"].values).tolist())
        if self.signal != Signal.LABELLED or not labels <= {0, 1}:
            return self
        return self._replace(signal=Signal.POSITIVES if labels == {1} and not self.has_lists else Signal.BINARY)


def choose_loss(found: DataSet, fitting: Fitting, asked: str, trains: bool) -> str:
    """Data that is only scored may be of another kind than the run's, and then takes its own usual loss."""
    options, labels = fitting.get(found.signal, ()), np.unique(found.examples["labels"].values)
    columns = ",".join(found.target_columns)
    leave_out = f"leave that out with data.ignore_columns=[{columns}], and every pair is a match" if columns else ""
    if found.signal in (Signal.TAUGHT, Signal.MARGINS):
        leave_out = f"leave them out with data.ignore_columns=[{columns}]" if columns else "leave task.teacher out"
    if not options:
        raise UserError(
            f"{found.name} has {found.signal.value}, and no loss of this task can use both; leave one out, as with "
            f"data.ignore_columns=[{found.target_columns[-1]}]"
        )
    if found.signal in (Signal.BINARY, Signal.LABELLED) and len(labels) == 1:
        raise UserError(
            f"{found.name}: every pair has the label {labels[0]:g}; check data.label_column, or {leave_out}"
        )
    if not trains:
        return asked if asked in options else options[0]
    if asked not in (*options, "auto"):
        raise UserError(
            f"{found.name} has {found.signal.value}{f' ({columns})' * bool(columns)}, which task.loss={asked} cannot "
            f"use; set task.loss to {' or '.join(options)}{f', or {leave_out}' * bool(leave_out)}"
        )
    if asked == "auto" and set(labels.tolist()) - {-1} == {0, 1, 2} and "label" in columns.casefold():
        raise UserError(
            f"{found.name}: the labels 0, 1 and 2 may be grades or classes, as in NLI. If a higher one is a better "
            f"match, set task.loss={options[0]}; classes are for `finetune classify`"
        )
    if asked == "auto" and found.signal == Signal.MARGINS and np.isin(found.examples["scores"].values, (0, -1)).all():
        raise UserError(
            f"{found.name}: {columns} has only 0 and 1, which may be no teacher's margins. If they are, set "
            f"task.loss={options[0]}. If every positive is the better match, {leave_out}"
        )
    return options[0] if asked == "auto" else asked


def join_sets(sets: Sequence[DataSet], numbers: Sequence[int]) -> Examples:
    """Adds the columns `signals`, one for each loss, and `sets` where `numbers` differ.

    Positives that are learned in-batch need none of these, nor their labels.
    """
    examples, counts = Examples.join([one.examples for one in sets]), [one.examples.count for one in sets]

    def column(values: Sequence[int]) -> Ragged:
        return Ragged.cut(np.repeat(np.array(values, np.int16), counts))

    if any(numbers):
        examples["sets"] = column(numbers)
    if all(one.loss == "in_batch" for one in sets):
        return examples.without("labels", "scores")
    examples["signals"] = column([_SIGNALS.index(one.signal) for one in sets])
    for loss in sorted({loss for one in sets for loss in one.loss.split("+")}):
        examples[loss_column(loss)] = column([loss in one.loss.split("+") for one in sets])
    return examples


def has_only_loss(examples: Examples, loss: str) -> bool:
    """Returns whether every data set that `join_sets` has joined takes `loss`."""
    if "signals" not in examples:
        return loss == "in_batch"
    return all(name in examples and examples[name].values.all() for name in map(loss_column, loss.split("+")))


def split_sets(examples: Examples) -> list[tuple[int, np.ndarray, Signal]]:
    """Returns the number, the rows and the signal of each data set that `join_sets` has joined."""
    numbers = examples["sets"].values if "sets" in examples else np.zeros(examples.count, np.int16)
    return [
        (number, rows, _SIGNALS[examples["signals"].values[rows[0]]] if "signals" in examples else Signal.POSITIVES)
        for number in np.unique(numbers).tolist()
        if len(rows := np.flatnonzero(numbers == number))
    ]
