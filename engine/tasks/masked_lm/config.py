"""The schema of a pretraining run."""

from typing import Literal

from pydantic import model_validator

from engine.training.config import RunConfig, TaskConfig


class MaskedLMConfig(TaskConfig):
    name: Literal["masked_lm"] = "masked_lm"


class Config(RunConfig):
    task: MaskedLMConfig = MaskedLMConfig()

    @model_validator(mode="after")
    def _a_row_holds_a_pair(self) -> "Config":
        if self.model.next_sentence and (length := self.data.seq_length) < 5:
            raise ValueError(f"data.seq_length must be at least 5 to hold a pair for model.next_sentence; got {length}")
        return self
