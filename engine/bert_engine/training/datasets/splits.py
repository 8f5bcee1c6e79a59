"""A run's examples: read, tokenized and split once, and kept in its cache for a resumed run and the other processes."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bert_engine.config.run import RunConfig
from bert_engine.data.examples.examples import SHOWN_COLUMNS, Examples
from bert_engine.data.examples.holdout import assign_folds, connect, hold_out
from bert_engine.data.fingerprints import Fingerprints, digest
from bert_engine.data.inputs import Inputs
from bert_engine.data.summary import describe_inputs
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.migrations import first_examples
from bert_engine.support.atomic import replacing
from bert_engine.support.errors import UserError
from bert_engine.support.run_layout import RunLayout
from bert_engine.tasks.base import Task, name_parts
from bert_engine.training.reuse import once

VERSION = 2  # of the rules by which files become examples
_USUAL_UNKNOWN = 0.05  # of all tokens
_KEYS = ("groups", "ties")  # columns that only the split needs


class Splits(NamedTuple):
    train: Examples
    valid: Examples

    def fingerprints(self, tokenizer: Tokenizer) -> Fingerprints:
        """They are of the examples and not of the files, which may be saved again in another form."""
        return Fingerprints(digest(self.train.digest(), self.valid.digest()), tokenizer.fingerprint, VERSION)


def read_splits(task: Task[Any], inputs: Inputs, config: RunConfig) -> tuple[Task[Any], Splits]:
    """Returns the task with what it has learned of the training data, and the examples."""
    fold, share = config.data.fold_of_folds, config.data.valid_share
    if fold and inputs.valid:
        raise UserError(
            f"data.train has a validation split, {name_parts(inputs.valid)}; for folds, name its train files"
        )
    # A teacher runs on the run's device and in its precision.
    keys = {
        "task": True,
        "data": True,
        "model": {"init_from"},
        "train": {"batch_size"},
        "engine": {"device", "precision"},
    }
    reading = config.model_dump_json(include=keys, exclude={"data": {"fold"}})  # type: ignore[arg-type]
    task, train, valid = once(reading, functools.partial(_read, task, inputs))
    if apart := _apart(task, train, valid, name_parts(inputs.valid)) if inputs.valid else None:
        trained, scored = apart
    else:
        where = name_parts(inputs.train_parts)
        valid, scored = train, _fold(task, train, *fold, where) if fold else _held_out(task, train, share, where)
        trained = ~scored
    splits = Splits(_rows(train.without(*_KEYS, *SHOWN_COLUMNS), trained), _rows(valid.without(*_KEYS), scored))
    origin = "" if apart else ", held out"
    task.report(f"Examples: {splits.train.count:,} to train on, and {splits.valid.count:,} to validate{origin}")
    return task, splits


def _read(task: Task[Any], inputs: Inputs) -> tuple[Task[Any], Examples, Examples]:
    for line in describe_inputs(inputs):
        task.report(line)
    with torch.random.fork_rng(devices=[]):  # The run's new weights must not depend on whether a teacher was loaded.
        task, train = task.learn_sets([source.parts for source in inputs.train])
        task.refuse_idle_keys()
        _warn_of_unknown_tokens(task, train)
        return task, train, task.read(inputs.valid) if inputs.valid else train


def _fold(task: Task[Any], examples: Examples, fold: int, folds: int, where: str) -> np.ndarray:
    groups = connect(task.groups(examples))
    if (count := int(groups.max()) + 1) < folds:
        raise UserError(f"{where} has {count} examples or groups of them, which is too few for {folds} folds")
    classes = task.classes(examples)
    chosen = assign_folds(classes, groups, folds)
    if task.has_one_class_a_row and len(np.unique(classes.values)) > 1:
        for number in range(folds):
            if not np.ptp(classes.values[chosen[classes.owners] == number]):
                raise UserError(
                    f"fold {number + 1} of {where} has only one class, so always guessing that would score 1; use "
                    f"fewer than {folds} folds, or add examples of the others"
                )
    return chosen == fold - 1


def _warn_of_unknown_tokens(task: Task[Any], examples: Examples) -> None:
    share = np.count_nonzero(examples["ids"].values == task.tokenizer.special.unk) / max(examples.tokens, 1)
    if share > _USUAL_UNKNOWN:
        task.report(
            f"Warning: {share:.0%} of the tokens of data.train are unknown to the tokenizer, so the model cannot read "
            "them; choose a model.init_from that knows this language"
        )


def _rows(examples: Examples, chosen: np.ndarray) -> Examples:
    return examples if chosen.all() else examples.take(np.flatnonzero(chosen))


def _held_out(task: Task[Any], examples: Examples, share: float | None, where: str) -> np.ndarray:
    groups = connect(task.groups(examples))
    texts = connect(examples["groups"]) if "groups" in examples else None
    held, count = hold_out(task.classes(examples), groups, share, texts), int(groups.max()) + 1
    if not held.any() and hold_out(task.classes(examples)).any():
        raise UserError(
            f"{where} has no example to spare for validation: as copies, or rows of one query or group, its "
            f"{examples.count:,} examples form only {count:,} groups, and a score on trained ones would mean nothing. "
            "Add different examples, or name a file of others as data.valid"
        )
    if not held.any():
        raise UserError(
            f"{where} has no example to spare for validation, since no two have the same label ({task.describe()}); "
            "check data.label_column, add examples, or name a file as data.valid"
        )
    if count < examples.count:
        task.report(
            f"Copies of a text, and rows of one query or group, stay on one side of the split: the {examples.count:,} "
            f"examples form {count:,} groups"
        )
    return held


def _apart(task: Task[Any], train: Examples, valid: Examples, where: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns which examples are trained on and which are scored, so that none is both, or None if no choice does."""
    trained, scored = np.ones(train.count, bool), np.ones(valid.count, bool)
    ours, theirs = task.identities(train), task.identities(valid)
    if ours is None or theirs is None:
        return trained, scored
    scored[theirs.owners[np.isin(theirs.values, ours.values)]] = False
    shared = f"data.train{', or in one of its groups' if task.data.group_column else ''}"
    if scored.any():
        if not scored.all():
            task.report(
                f"{where}: {np.count_nonzero(~scored):,} of its {valid.count:,} examples are also in {shared}, so the "
                f"score is that of the other {np.count_nonzero(scored):,}"
            )
        return trained, scored
    trained[ours.owners[np.isin(ours.values, theirs.values)]] = False
    if not trained.any():
        task.report(f"{where} has the same examples as {shared}, so a sample of them is held out in its place")
        return None
    task.report(
        f"{where}: all its examples are also in {shared}, so {np.count_nonzero(~trained):,} are left out of training"
    )
    return trained, ~scored


class SplitCache:
    """Its files are named for the input and for the result, so that a stale one is never opened."""

    def __init__(self, config: RunConfig, inputs: Inputs) -> None:
        self._folder, self._inputs = config.data.cache or RunLayout(config.output).cache, inputs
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
        reading = first_examples.cache_keys(self._reading) if fingerprints.version == 1 else self._reading
        name = digest(fingerprints.version, reading, self._inputs.digests(self._folder), fingerprints.text)
        return [self._folder / f"examples-{name}.{split}.safetensors" for split in Splits._fields]
