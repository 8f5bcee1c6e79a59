"""The schema of a run that learns embeddings. docs/search.md describes each key."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from bert_engine.config.finetuning import FineTuningConfig
from bert_engine.tasks.search.config import SearchConfig


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class EmbedConfig(SearchConfig):
    name: Literal["embed"] = "embed"
    loss: Literal[
        "auto", "in_batch", "cosent", "contrastive", "margin_mse", "kl", "in_batch+kl", "in_batch+margin_mse"
    ] = "auto"
    scale: float = Field(default=20, gt=0)
    matryoshka: Annotated[tuple[PositiveInt, ...], BeforeValidator(_as_list)] = ()
    truncate_dim: PositiveInt | None = None
    pooling: Literal["mean", "cls", "last"] | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    prompt_name: str | None = None


class Config(FineTuningConfig):
    shared_keys = ("weights",)
    task: EmbedConfig = EmbedConfig()
