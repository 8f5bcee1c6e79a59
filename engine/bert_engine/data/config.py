"""The `data` section of a run's config."""

import re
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


def _as_names(sources: Any) -> Any:
    return [str(source) for source in sources] if isinstance(sources, tuple) else sources


def _as_share(value: Any) -> Any:
    """A number is a share of the training data, and anything else names sources."""
    if isinstance(value, str) and (number := re.fullmatch(r"(\d*\.?\d+)(%?)", value)) and not Path(value).exists():
        value = float(number[1]) / (100 if number[2] else 1)
    if not isinstance(value, int | float):
        return None if value is None else tuple(_as_list(value))
    if not 0 < value < 1:
        raise ValueError(f"must name data, or be the share to hold out, between 0 and 1; got {value}")
    return value


def _as_cells(value: Any) -> list[str]:
    given = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return ["" if one is None else str(one).lower() if isinstance(one, bool) else str(one).strip() for one in given]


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
SourcesOrShare = Annotated[
    tuple[str | InMemorySplits, ...] | float | None,
    BeforeValidator(_as_share),
    PlainSerializer(_as_names, when_used="json"),
]
Cells = Annotated[tuple[str, ...], BeforeValidator(_as_cells)]  # one or several, as a file spells them
Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]  # of a column or a sheet
Columns = Annotated[Name, BeforeValidator(_as_one_name)]  # A list of them is read as one text.
VocabType = Literal["uncased", "cased", "bpe"]


class ReadingConfig(Settings):
    """How a file becomes a model's input, in a run and for a trained model alike."""

    text_column: Columns = "text"
    pair_column: Columns | None = None
    label_column: Name | Annotated[Cells, Field(min_length=1)] = Field(default="label", union_mode="left_to_right")
    sentence_column: Name | None = None
    group_column: Name | None = None
    weight_column: Name | None = None
    ignore_columns: Cells = ()
    skip_labels: Cells = ()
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
    valid: SourcesOrShare = None
    weights: tuple[float, ...] | None = None
    fold: str | None = None


class DataConfig(ReadingConfig, _SourcesConfig):
    vocab_size: int = Field(default=30522, ge=16, le=2**24)
    vocab_type: VocabType = "uncased"
    cache: Folder | None = None

    @property
    def valid_share(self) -> float | None:
        return self.valid if isinstance(self.valid, float) else None

    @property
    def valid_sources(self) -> tuple[str | InMemorySplits, ...]:
        return self.valid if isinstance(self.valid, tuple) else ()

    @property
    def fold_of_folds(self) -> tuple[int, int] | None:
        found = re.fullmatch(r"(\d{1,5})/(\d{1,5})", self.fold or "")
        return (int(found[1]), int(found[2])) if found else None

    @model_validator(mode="after")
    def _check_fold(self) -> "DataConfig":
        fold, folds = self.fold_of_folds or (0, 0)
        if self.fold is not None and not (1 <= fold <= folds > 1):
            raise ValueError(f"data.fold must be like 2/5, for the second of five folds; got {self.fold!r:.40}")
        if self.fold and self.valid:
            raise ValueError("data.fold takes the validation rows from data.train; leave data.valid out")
        return self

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
