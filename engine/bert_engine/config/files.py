"""A run's config from a YAML file and `key=value` overrides, and back."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from bert_engine.config.run import RunConfig, set_key
from bert_engine.support.errors import UserError
from bert_engine.support.resources import shipped
from bert_engine.support.yaml_mapping import parse, read_mapping

_ALTERNATIVES = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
_ALTERNATIVES |= {"engine.schedule.warmup_ratio": "engine.schedule.warmup_steps"}
_ALTERNATIVES |= {"train.batch_size": "train.batch_size_per_device"}
_BLANKS_COUNT = ("_prompt", ".separator", ".delimiter")  # the ends of the keys whose value may be or end in a blank


def read_values(config: str | Path | Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of a YAML file, a shipped config or a mapping. `output` defaults to runs/<the file's name>."""
    values: dict[str, Any] = {}
    if isinstance(config, Mapping):
        for key, value in config.items():
            set_key(values, key, value)
    else:
        path = _find(Path(config).expanduser())
        values = {"output": Path("runs", path.stem), **read_mapping(path)}
    for key, value in changes.items():
        set_key(values, key, value)
        # An override replaces the file's other way to say the same.
        if value is not None and key in _ALTERNATIVES and _ALTERNATIVES[key] not in changes:
            set_key(values, _ALTERNATIVES[key], None)
    if values.get("data") is None:
        values["data"] = {}  # So that the message names data.train.
    return values


def refuse_idle_overrides(configs: Sequence[RunConfig], overrides: Mapping[str, Any]) -> None:
    """Refuses one that has an effect in none of `configs`. A file may hold such keys, for overrides to choose among."""
    for key, why in configs[0].idle_keys().items():
        is_given = key in overrides and any(one.flat()[key] != one.flat_defaults()[key] for one in configs)
        if is_given and all(key in one.idle_keys() for one in configs):
            raise UserError(f"{key} has no effect {why}; leave it out")


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the value of each `key=value` of a command line, by dotted key."""
    return dict(map(_parse_override, overrides))


def dump_config(config: RunConfig) -> str:
    """Returns YAML with every value, which `load_config` reads back."""
    values: dict[str, Any] = {}
    for key, value in config.flat().items():
        set_key(values, key, value)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _find(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        return path
    known = {config.stem: config for config in sorted(shipped("configs").glob("*.yaml"))}
    name = path.name.removesuffix(".yaml")
    # configs/ is where a checkout has them, so that a command from the docs works anywhere.
    if name in known and path.parent in (Path(), Path("configs")):
        return known[name]
    close = difflib.get_close_matches(name, known, n=1)
    problem = "is a folder, not a config file" if path.is_dir() else "is neither a file nor a shipped config"
    hint = f"did you mean {close[0]}? " if close else ""
    raise UserError(f"{path} {problem}; {hint}the shipped ones are {', '.join(known)}")


def _parse_override(override: str) -> tuple[str, Any]:
    before, equals, typed = override.partition("=")
    key, text = before.strip(), typed.strip()
    if not key or not equals:
        raise UserError(f"an override looks like train.steps=200; got {override!r}")
    if text in ("null", "~"):
        return key, None
    if text.startswith(tuple("[{\"'")):
        return key, parse(text, f"the value of {key}")
    # Anything else is taken as typed: to YAML, *.txt is an alias and "a #1" has a comment.
    return key, typed if before.endswith(_BLANKS_COUNT) else text or None
