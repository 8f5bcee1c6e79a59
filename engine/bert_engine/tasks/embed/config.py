"""The schema of a run that learns embeddings. docs/finetuning.md describes each key."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from bert_engine.config.finetuning import FineTuningConfig, Names
from bert_engine.config.run import TaskConfig


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class EmbedConfig(TaskConfig):
    name: Literal["embed"] = "embed"
    negative_columns: Names | None = None
    scale: float = Field(default=20, gt=0)
    matryoshka: Annotated[tuple[PositiveInt, ...], BeforeValidator(_as_list)] = ()
    query_prompt: str | None = None
    document_prompt: str | None = None
    prompt_name: str | None = None


class Config(FineTuningConfig):
    task: EmbedConfig = EmbedConfig()
