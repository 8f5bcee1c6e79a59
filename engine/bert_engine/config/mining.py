"""The keys under `task` that are those of `bert-engine mine` itself. docs/search.md describes each."""

from pydantic import Field, PositiveInt, model_validator

from bert_engine.support.validation import Settings


class MiningKeys(Settings):
    negatives: PositiveInt = 5
    min_rank: PositiveInt = 1
    max_rank: int = Field(default=100, gt=0, le=10_000)
    margin: float | None = Field(default=0.05, ge=0, lt=1)
    teacher: str | None = Field(default=None, min_length=1)


class MiningConfig(Settings):
    task: MiningKeys = MiningKeys()

    @model_validator(mode="after")
    def _has_enough_ranks(self) -> "MiningConfig":
        if self.task.max_rank < (least := self.task.min_rank + self.task.negatives - 1):
            raise ValueError(f"task.max_rank must be at least {least}, to hold task.negatives from task.min_rank on")
        return self
