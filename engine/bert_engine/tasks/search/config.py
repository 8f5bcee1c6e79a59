"""The keys that the tasks embed and rerank have in common. docs/search.md describes each."""

from pydantic import Field, PositiveInt

from bert_engine.config.finetuning import Names
from bert_engine.config.run import TaskConfig
from bert_engine.data.config import Cells, Columns, Folder, Name
from bert_engine.support.validation import Settings


class SetConfig(Settings):
    """What one entry of `data.train` has of its own, in place of the key of that name under `data` or `task`."""

    text_column: Columns | None = None
    pair_column: Columns | None = None
    label_column: Name | None = None
    ignore_columns: Cells | None = None
    header: bool | None = None
    negative_columns: Names | None = None
    loss: str | None = None


class SearchConfig(TaskConfig):
    loss: str = "auto"
    negative_columns: Names | None = None
    negatives: PositiveInt | None = None
    teacher: str | None = Field(default=None, min_length=1)
    sets: tuple[SetConfig, ...] | None = None
    run_file: Folder | None = None
    ignore_identical_ids: bool = False

    @property
    def has_keys_by_entry(self) -> bool:
        return bool(self.sets)
