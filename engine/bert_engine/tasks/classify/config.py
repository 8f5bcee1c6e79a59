"""The schema of a run that classifies texts. docs/finetuning.md describes each key."""

from typing import Annotated, Literal

from pydantic import Field

from bert_engine.config.finetuning import ClassWeights, FineTuningConfig, Names
from bert_engine.config.run import TaskConfig

Kind = Literal["single", "multi", "number"]
Probability = Annotated[float, Field(gt=0, lt=1)]


class ClassifyConfig(TaskConfig):
    name: Literal["classify"] = "classify"
    kind: Literal["auto", "single", "multi", "number"] = "auto"
    labels: Names | None = None
    separator: str | None = Field(default=None, min_length=1)
    threshold: Probability | Literal["auto"] | tuple[Probability, ...] = 0.5
    class_weights: ClassWeights = None
    teacher: str | None = Field(default=None, min_length=1)
    long_texts: Literal["cut", "windows"] = "cut"


class Config(FineTuningConfig):
    task: ClassifyConfig = ClassifyConfig()
