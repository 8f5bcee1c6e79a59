"""The `data` section of a run's config."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from engine.validation import Settings


def _as_path(value: Any) -> Any:
    if value == "":
        raise ValueError("must be a path; got nothing")
    return value


def _as_list(value: Any) -> Any:
    sources = value if isinstance(value, list | tuple) else [value]
    if not sources or not all(source and isinstance(source, str | Path) for source in sources):
        raise ValueError(f"must be a file, folder or glob, or a list of them; got {value!r:.80}")
    return [str(source) for source in sources]


Folder = Annotated[Path, BeforeValidator(_as_path), AfterValidator(Path.expanduser)]
Sources = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Layout = Literal["auto", "blank_lines", "lines"]


class DataConfig(Settings):
    train: Sources
    valid: Sources | None = None
    text_column: str = Field(default="text", min_length=1)
    documents: Layout = "auto"
    tokenizer: str | None = Field(default=None, min_length=1)
    vocab_size: int = Field(default=30522, ge=16, le=2**24)
    seq_length: int = Field(default=512, ge=4, le=2**20)
    mask_ratio: float = Field(default=0.15, gt=0, le=1)
    whole_word_mask: bool = False
    cache: Folder | None = None
