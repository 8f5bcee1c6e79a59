"""What a model can do. A task is a package here with `config.Config`, which needs no torch, and `task.TASK`."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bert_engine.config.files import parse_overrides, read_values, refuse_idle_overrides
from bert_engine.config.run import RunConfig, TaskConfig
from bert_engine.support.errors import UserError
from bert_engine.support.validation import validate

if TYPE_CHECKING:
    from bert_engine.tasks.base import Task

NAMES = ("masked_lm", "classify", "tag", "answer", "embed", "rerank")


def load_config(
    config: str | Path | Mapping[str, Any], overrides: Sequence[str] | Mapping[str, Any] = (), needs_task: bool = False
) -> RunConfig:
    """From a YAML file, a shipped config's name or nested mappings, with `key=value` texts or dotted keys on top."""
    changes = overrides if isinstance(overrides, Mapping) else parse_overrides(overrides)
    loaded = config_with(config, changes, needs_task)
    refuse_idle_overrides([loaded], changes)
    return loaded


def config_with(
    config: str | Path | Mapping[str, Any], changes: Mapping[str, Any], needs_task: bool = False
) -> RunConfig:
    """Is `load_config` for one run of several, in which a change may have no effect."""
    values = read_values(config, changes)
    source = "the config" if isinstance(config, Mapping) else str(config)
    section = values.get("task")
    given, data = section.get("name") if isinstance(section, Mapping) else section, values["data"]
    has_labels = isinstance(data, Mapping) and (data.get("label_column", "label") != "label" or data.get("pair_column"))
    if not given and (needs_task or has_labels):
        raise UserError(f"{source}: task.name is required for fine-tuning; set it to one of {', '.join(NAMES)}")
    name = str(given or NAMES[0]).lower()
    if name not in NAMES:
        raise UserError(f"{source}: task.name must be one of {', '.join(NAMES)}; got {name!r:.80}")
    return validate(importlib.import_module(f"{__name__}.{name}.config").Config, values, source)


def task_named(name: str) -> "type[Task[Any]]":
    if name not in NAMES:
        raise UserError(f"this bert-engine has no task {name}; upgrade it")
    return importlib.import_module(f"{__name__}.{name}.task").TASK


def task_schema(name: str) -> type[TaskConfig]:
    """Returns the class of the section `task`."""
    task_named(name)
    return importlib.import_module(f"{__name__}.{name}.config").Config.model_fields["task"].annotation
