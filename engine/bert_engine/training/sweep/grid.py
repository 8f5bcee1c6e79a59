"""From the command's `--try` lists to the config and the folder of each run."""

import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bert_engine.config.files import parse_overrides, refuse_idle_overrides
from bert_engine.config.run import RunConfig
from bert_engine.data.fingerprints import digest
from bert_engine.support.errors import UserError
from bert_engine.tasks import config_with

MAX_RUNS = 10_000
FOLD_KEY = "data.fold"
_LONGEST_NAME = 100


class Trial(NamedTuple):
    values: dict[str, str]  # of the keys that vary, as they were typed
    config: RunConfig


def plan_trials(config: str, overrides: Sequence[str], tries: Sequence[str], folds: int | None) -> list[Trial]:
    """Validates every run's config, so that a fault in the last one shows before the first starts."""
    fixed, lists = parse_overrides(overrides), _parse_tries(tries)
    if folds is not None:
        if folds < 2 or FOLD_KEY in lists:
            raise UserError(f"--folds must be at least 2, and takes the place of {FOLD_KEY}")
        lists[FOLD_KEY] = [f"{number}/{folds}" for number in range(1, min(folds, MAX_RUNS + 1) + 1)]
    if not lists:
        raise UserError("a sweep needs something to vary, as in --try 'engine.optimizer.lr=[3e-5,1e-4]' or --folds 5")
    if both := [key for key in lists if key in fixed]:
        raise UserError(f"{both[0]} is both set and tried; leave one of them out")
    combinations = list(itertools.islice(itertools.product(*lists.values()), MAX_RUNS + 1))
    if len(combinations) > MAX_RUNS:
        raise UserError(f"a sweep has at most {MAX_RUNS:,} runs; try fewer values")
    trials: dict[str, Trial] = {}
    for combination in combinations:
        tried = dict(zip(lists, combination, strict=True))
        own, values = config_with(config, fixed | tried), {key: _spell(value) for key, value in tried.items()}
        if same := trials.get(identity := json.dumps([own.flat(), sorted(own.model.model_fields_set)])):
            key = next((key for key in values if values[key] != same.values[key]), None)
            raise UserError(f"--try {key or 'lists'}: two of the values are the same; leave one out")
        _check_output(own)
        _check_comparable(own, lists)
        places = {"output": own.output / _folder_name(values), "data.cache": own.data.cache or own.output / "cache"}
        trials[identity] = Trial(values, own.updated(places))
    refuse_idle_overrides([trial.config for trial in trials.values()], fixed | lists)
    return list(trials.values())


def _parse_tries(tries: Sequence[str]) -> dict[str, list[Any]]:
    lists: dict[str, list[Any]] = {}
    for text in tries:
        ((key, values),) = parse_overrides([text]).items()
        if not isinstance(values, list) or not values:
            raise UserError(f"--try takes a key and a list in brackets, as in 'engine.seed=[0,1]'; got {text!r:.80}")
        if key in lists or key == "output":
            raise UserError(f"--try {key}: " + ("it is given twice" if key in lists else "the sweep names the folders"))
        lists[key] = values
    return lists


def _check_output(config: RunConfig) -> None:
    output = Path(os.path.realpath(config.output))
    for entry in (*config.data.train, *config.data.valid_sources):
        if output.is_relative_to(os.path.realpath(os.path.expanduser(str(entry)))):
            raise UserError(f"output lies in {entry}, so later runs would read earlier ones as data; choose another")


def _check_comparable(config: RunConfig, lists: Mapping[str, Sequence[Any]]) -> None:
    for key, is_validation_fixed, remedy in (
        ("data.train", config.data.valid_sources, "a file as data.valid"),
        ("task.negatives", config.data.valid_sources, "a file as data.valid"),
        ("data.mask_ratio", config.data.valid_mask_ratio, "one data.valid_mask_ratio"),
    ):
        if len(lists.get(key, ())) > 1 and not is_validation_fixed:
            raise UserError(
                f"--try {key} would give each run another validation, and the easiest would win; name {remedy}"
            )


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spell, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_spell(item)}' for key, item in value.items())}}}"
    return "null" if value is None else str(value)


def _folder_name(values: Mapping[str, str]) -> str:
    """Names a run for its values, so that it is found again when more are tried: lr-1e-4_seed-0."""
    short = [key.rpartition(".")[2] for key in values]
    keys = short if len(set(short)) == len(short) else list(values)
    texts = [value.replace("/", "of") if key == FOLD_KEY else value for key, value in values.items()]
    name = "_".join(f"{key}-{text}" for key, text in zip(keys, texts, strict=True))
    safe = re.sub(r"[^a-z0-9_.-]+", "-", name.lower())[:_LONGEST_NAME]
    return name if safe == name else f"{safe.rstrip('-')}-{digest(name)[:6]}"
