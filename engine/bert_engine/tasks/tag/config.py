"""The schema of a run that tags words. docs/finetuning.md describes each key."""

from typing import Literal

from pydantic import Field

from bert_engine.config.finetuning import ClassWeights, FineTuningConfig, Names
from bert_engine.config.run import TaskConfig

Splitting = Literal["tokenizer", "text", "tokens", "words", "characters"]


class TagConfig(TaskConfig):
    name: Literal["tag"] = "tag"
    labels: Names | None = None
    entities: bool = True
    class_weights: ClassWeights = None
    teacher: str | None = Field(default=None, min_length=1)
    splitting: Splitting | None = None
    joiners: Names | None = None
    whole_words: Names | None = None


class Config(FineTuningConfig):
    task: TagConfig = TagConfig()
