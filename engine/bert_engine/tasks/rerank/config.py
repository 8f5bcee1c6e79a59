"""The schema of a run that trains a reranker. docs/search.md describes each key."""

from typing import Literal

from pydantic import Field

from bert_engine.config.finetuning import FineTuningConfig
from bert_engine.tasks.search.config import SearchConfig


class RerankConfig(SearchConfig):
    name: Literal["rerank"] = "rerank"
    loss: Literal["auto", "bce", "listwise", "mse", "margin_mse", "kl"] = "auto"
    first_stage: str | None = Field(default=None, min_length=1)


class Config(FineTuningConfig):
    shared_keys = ("weights",)
    task: RerankConfig = RerankConfig()
