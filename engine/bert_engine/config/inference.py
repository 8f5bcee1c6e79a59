"""The keys that a loaded model takes. They are those of a run, as far as they bear on using a model."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import Field, create_model

from bert_engine.config.finetuning import Names
from bert_engine.config.run import TaskConfig, set_key
from bert_engine.data.config import ReadingConfig
from bert_engine.runtime.config import DeviceConfig
from bert_engine.support.validation import Settings, validate


class InputConfig(ReadingConfig):
    keep_columns: Names = ()


class BatchConfig(Settings):
    batch_size: int = Field(default=32, gt=0)  # for a loss that depends on it


class InferenceConfig(Settings):
    task: TaskConfig
    data: InputConfig = InputConfig()
    engine: DeviceConfig = DeviceConfig()
    train: BatchConfig = BatchConfig()


def inference_config(task: type[TaskConfig], keys: Mapping[str, Any]) -> InferenceConfig:
    """Validates dotted keys, with `task` as the schema of that section."""
    values: dict[str, Any] = {"task": {}}
    for key, value in keys.items():
        set_key(values, key, value)
    return validate(_with_task(task), values)


@cache
def _with_task(task: type[TaskConfig]) -> type[InferenceConfig]:
    return create_model("InferenceConfig", __base__=InferenceConfig, task=(task, ...))
