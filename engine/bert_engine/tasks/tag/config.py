"""The schema of a run that tags words. docs/finetuning.md describes each key."""

from typing import Literal

from pydantic import model_validator

from bert_engine.config.finetuning import FineTuningConfig, Names
from bert_engine.config.run import TaskConfig


class TagConfig(TaskConfig):
    name: Literal["tag"] = "tag"
    labels: Names | None = None
    entities: bool = True


class Config(FineTuningConfig):
    task: TagConfig = TagConfig()

    @model_validator(mode="after")
    def _has_one_text(self) -> "Config":
        if self.data.pair_column:
            raise ValueError("data.pair_column is for classify and embed; leave it out of task tag")
        return self
