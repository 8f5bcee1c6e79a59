"""A run's examples: read, tokenized and split once, and kept in its cache for a resumed run and the other processes."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bert_engine.config.run import RunConfig
from bert_engine.data.examples.examples import Examples
from bert_engine.data.examples.sampling import hold_out
from bert_engine.data.fingerprints import Fingerprints, digest
from bert_engine.data.inputs import Inputs
from bert_engine.data.summary import describe_inputs
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.support.atomic import replacing
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Task, name_parts

_VERSION = 1  # of the rules by which files become examples


class Splits(NamedTuple):
    train: Examples
    valid: Examples

    def fingerprints(self, tokenizer: Tokenizer) -> Fingerprints:
        """They are of the examples and not of the files, which may be saved again in another form."""
        return Fingerprints(digest(self.train.digest(), self.valid.digest()), tokenizer.fingerprint)


def read_splits(task: Task[Any], inputs: Inputs) -> tuple[Task[Any], Splits]:
    """Returns the task with what it has learned of the training data, and the examples."""
    for line in describe_inputs(inputs):
        task.report(line)
    task, train = task.learn(inputs.train_parts)
    if inputs.valid:
        splits, origin = Splits(train, task.read(inputs.valid)), ""
    else:
        held = hold_out(task.classes(train))
        if not held.any():
            raise UserError(
                f"{name_parts(inputs.train_parts)} has no example to spare for validation, since no two have the same "
                f"label ({task.describe()}); check data.label_column, add examples, or name data.valid"
            )
        splits, origin = Splits(train.take(np.flatnonzero(~held)), train.take(np.flatnonzero(held))), ", held out"
    task.report(f"Examples: {splits.train.count:,} to train on, and {splits.valid.count:,} to validate{origin}")
    return task, splits


class SplitCache:
    """Its files are named for the input and for the result, so that a stale one is never opened."""

    def __init__(self, config: RunConfig, inputs: Inputs) -> None:
        self._folder, self._inputs = config.data.cache or config.output / "cache", inputs
        # The other processes take their tokenizer from the template, so its name must not count.
        self._reading = config.model_dump(mode="json", include={"task", "data"}, exclude={"data": {"tokenizer"}})

    def load(self, fingerprints: Fingerprints) -> Splits | None:
        train, valid = map(Examples.load, self._paths(fingerprints))
        return Splits(train, valid) if train and valid else None

    def save(self, splits: Splits, fingerprints: Fingerprints) -> None:
        for path, examples in zip(self._paths(fingerprints), splits, strict=True):
            with replacing(path) as draft:
                draft.write_bytes(examples.to_bytes())

    def _paths(self, fingerprints: Fingerprints) -> list[Path]:
        name = digest(_VERSION, self._reading, self._inputs.digests(self._folder), fingerprints.text)
        return [self._folder / f"examples-{name}.{split}.safetensors" for split in Splits._fields]
