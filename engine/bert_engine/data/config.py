"""The `data` section of a run's config."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from bert_engine.data.files import Dialect, Documents, InMemorySplits, Quoting
from bert_engine.data.files.records import JOIN
from bert_engine.support.validation import Settings


def _as_path(value: Any) -> Any:
    if value == "":
        raise ValueError("must be a path; got nothing")
    return value


def _as_list(value: Any) -> list[str | InMemorySplits]:
    sources = value if isinstance(value, list | tuple) else [value]
    if not sources or not all(
        InMemorySplits.takes(one) or (isinstance(one, str | Path | InMemorySplits) and one) for one in sources
    ):
        raise ValueError(f"must be a file, folder or glob, a data set, or a list of them; got {value!r:.80}")
    return [
        InMemorySplits(one) if InMemorySplits.takes(one) else one if isinstance(one, InMemorySplits) else str(one)
        for one in sources
    ]


def _as_names(sources: tuple[str | InMemorySplits, ...]) -> list[str]:
    return [str(source) for source in sources]


def _as_one_name(value: Any) -> Any:
    return JOIN.join(map(str, value)) if isinstance(value, list | tuple) else value


def _as_delimiter(value: str) -> str:
    sign = {"tab": "\t", "\\t": "\t"}.get(value.lower(), value)
    if len(sign) != 1 or sign in '"\r\n':
        raise ValueError(f"must be one character, or the word tab; got {value!r:.40}")
    return sign


def _as_encoding(value: str) -> str:
    try:
        " ".encode(value)
    except (LookupError, ValueError):
        raise ValueError(f"must be an encoding such as cp1252, latin-1, gbk or shift_jis; got {value!r:.40}") from None
    return value


Folder = Annotated[Path, BeforeValidator(_as_path), AfterValidator(Path.expanduser)]
Sources = Annotated[
    tuple[str | InMemorySplits, ...], BeforeValidator(_as_list), PlainSerializer(_as_names, when_used="json")
]
Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]  # of a column or a sheet
Columns = Annotated[Name, BeforeValidator(_as_one_name)]  # A list of them is read as one text.
VocabType = Literal["uncased", "cased", "bpe"]


class ReadingConfig(Settings):
    """How a file becomes a model's input, in a run and for a trained model alike."""

    text_column: Columns = "text"
    pair_column: Columns | None = None
    label_column: Name = "label"
    documents: Documents = "auto"
    quoting: Quoting = "auto"
    header: bool = True
    delimiter: Annotated[str, AfterValidator(_as_delimiter)] | None = None
    sheet: Name | None = None
    encoding: Annotated[str, AfterValidator(_as_encoding)] | None = None
    tokenizer: str | None = Field(default=None, min_length=1)
    seq_length: int = Field(default=512, ge=4, le=2**20)
    mask_ratio: float = Field(default=0.15, gt=0, le=1)
    valid_mask_ratio: float | None = Field(default=None, gt=0, le=1)
    whole_word_mask: bool = False

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.quoting, self.header, self.delimiter, self.sheet)


class _SourcesConfig(Settings, arbitrary_types_allowed=True):
    train: Sources
    valid: Sources | None = None
    weights: tuple[float, ...] | None = None


class DataConfig(ReadingConfig, _SourcesConfig):
    vocab_size: int = Field(default=30522, ge=16, le=2**24)
    vocab_type: VocabType = "uncased"
    cache: Folder | None = None

    @model_validator(mode="after")
    def _check_weights(self) -> "DataConfig":
        if self.weights is None:
            return self
        if len(self.weights) != len(self.train):
            raise ValueError(
                f"data.weights must have one number for each of the {len(self.train)} entries of data.train; "
                f"got {len(self.weights)}"
            )
        if min(self.weights) < 0 or not any(self.weights):
            raise ValueError(f"data.weights must be 0 or more, and not all 0; got {list(self.weights)}")
        return self
