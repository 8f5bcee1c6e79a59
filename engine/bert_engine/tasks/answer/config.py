"""The schema of a run that learns to answer questions. docs/answering.md describes each key."""

from typing import Literal

from pydantic import Field

from bert_engine.config.finetuning import FineTuningConfig
from bert_engine.config.run import TaskConfig


class AnswerConfig(TaskConfig):
    name: Literal["answer"] = "answer"
    stride: int | None = Field(default=None, ge=0)
    max_answer_length: int | None = Field(default=None, ge=1)
    unanswerable: bool | None = None


class Config(FineTuningConfig):
    task: AnswerConfig = AnswerConfig()
