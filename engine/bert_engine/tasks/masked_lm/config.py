"""The schema of a pretraining run."""

from typing import Literal

from pydantic import model_validator

from bert_engine.config.run import RunConfig, TaskConfig


class MaskedLMConfig(TaskConfig):
    name: Literal["masked_lm"] = "masked_lm"
    decoder_bias: Literal["zeros", "frequencies"] = "zeros"


class Config(RunConfig):
    task: MaskedLMConfig = MaskedLMConfig()

    @model_validator(mode="after")
    def _sections_suit_the_task(self) -> "Config":
        if self.task.decoder_bias != "zeros" and self.model.init_from:
            raise ValueError("task.decoder_bias is for a new model; with model.init_from the bias is that model's")
        if self.data.valid_share:
            raise ValueError("data.valid takes a share only in fine-tuning; name a file, or leave it out")
        if self.model.next_sentence and (length := self.data.seq_length) < 5:
            raise ValueError(f"data.seq_length must be at least 5 to hold a pair for model.next_sentence; got {length}")
        return self
