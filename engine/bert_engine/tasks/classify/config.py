"""The schema of a run that classifies texts. docs/finetuning.md describes each key."""

from typing import Literal

from pydantic import Field

from bert_engine.config.finetuning import FineTuningConfig, Names
from bert_engine.config.run import TaskConfig

Kind = Literal["single", "multi", "number"]


class ClassifyConfig(TaskConfig):
    name: Literal["classify"] = "classify"
    kind: Literal["auto", "single", "multi", "number"] = "auto"
    labels: Names | None = None
    separator: str | None = Field(default=None, min_length=1)
    threshold: float = Field(default=0.5, gt=0, lt=1)


class Config(FineTuningConfig):
    task: ClassifyConfig = ClassifyConfig()
