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
from bert_engine.support.atomic import replacing
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Problem, name_parts

_VERSION = 1  # of the rules by which files become examples


class Data(NamedTuple):
    train: Examples
    valid: Examples

    def fingerprints(self, problem: Problem[Any]) -> Fingerprints:
        """Of the examples and not of the files, which may be saved again in another form."""
        return Fingerprints(digest(self.train.digest(), self.valid.digest()), problem.tokenizer.fingerprint)


def read_data(problem: Problem[Any], inputs: Inputs) -> Data:
    for line in describe_inputs(inputs):
        problem.report(line)
    train = problem.read(inputs.train_parts)
    if inputs.valid:
        data, origin = Data(train, problem.read(inputs.valid)), ""
    else:
        held = hold_out(problem.classes(train))
        if not held.any():
            raise UserError(
                f"{name_parts(inputs.train_parts)} has no example to spare for validation, since no two have the same "
                f"label ({problem.describe()}); check data.label_column, add examples, or name data.valid"
            )
        data, origin = Data(train.take(np.flatnonzero(~held)), train.take(np.flatnonzero(held))), ", held out"
    problem.report(f"Examples: {data.train.count:,} to train on, and {data.valid.count:,} to validate{origin}")
    return data


class Cache:
    """Its files are named for the input and for the result, so that a stale one is never opened."""

    def __init__(self, config: RunConfig, inputs: Inputs, fingerprints: Fingerprints) -> None:
        folder = config.data.cache or config.output / "cache"
        reading = config.model_dump(mode="json", include={"task": True, "data": True})
        self._stem = folder / f"examples-{digest(_VERSION, reading, inputs.digests(folder), fingerprints.text)}"

    def load(self) -> Data | None:
        found = [Examples.load(self._path(name)) for name in Data._fields]
        return Data(found[0], found[1]) if found[0] and found[1] else None

    def save(self, data: Data) -> None:
        for name, examples in data._asdict().items():
            with replacing(self._path(name)) as draft:
                draft.write_bytes(examples.to_bytes())

    def _path(self, name: str) -> Path:
        return self._stem.with_suffix(f".{name}.safetensors")
