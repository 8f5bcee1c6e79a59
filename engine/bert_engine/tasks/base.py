"""What sets one kind of fine-tuning apart. Runs, `evaluate` and `predict` are written once, against this."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np
from torch import Tensor, nn

from bert_engine.config.run import C
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.framing import Framer
from bert_engine.data.examples.packing import Packed, Section, Shape, exact_shape, pack
from bert_engine.data.files import Part
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.models.config import EncoderConfig, HeadKind
from bert_engine.support.errors import UserError
from bert_engine.training.datasets.base import Report, Scores

Row = Sequence[Any]  # the cells that a prediction is made from


class Start(NamedTuple):
    """The model that a problem starts from, and the labels of its head if that is of the problem's kind."""

    name: str
    folder: Path | None = None
    labels: tuple[str, ...] = ()
    problem_type: str | None = None


@dataclass(eq=False)
class Problem(ABC, Generic[C]):
    config: C
    tokenizer: Tokenizer
    start: Start
    report: Report
    learns: bool = False  # the next data that it reads settles its labels, which until then are those of `start`

    head: ClassVar[HeadKind]
    gives_arrays: ClassVar[bool] = False  # its answers may go into a .npy file

    def __post_init__(self) -> None:
        self.framer = Framer(self.tokenizer, self.config.data.seq_length)
        self.keeps_head = False

    @classmethod
    def default_seq_length(cls, folder: Path) -> int | None:
        """Where a model's files name one for this use."""
        return None

    # From files to examples

    def read(self, parts: Sequence[Part]) -> Examples:
        self.framer.cut = 0
        examples = self.read_examples(parts)
        self.learns = False
        self.report_cuts(parts)
        return examples

    def report_cuts(self, parts: Sequence[Part]) -> None:
        if self.framer.cut:
            texts = "1 text was" if self.framer.cut == 1 else f"{self.framer.cut:,} texts were"
            self.report(f"{name_parts(parts)}: {texts} cut to the {self.framer.limit} tokens of data.seq_length")

    @abstractmethod
    def read_examples(self, parts: Sequence[Part]) -> Examples: ...

    def classes(self, examples: Examples) -> Ragged:
        """Those of each example, all of which a held-out sample should have."""
        return Ragged.cut(np.zeros(examples.count, np.int32))

    @abstractmethod
    def describe(self) -> str:
        """What was read, as in "77 classes"."""

    # The model

    @abstractmethod
    def with_head(self, config: EncoderConfig) -> EncoderConfig: ...

    def complete(self, model: Any, hidden: int) -> nn.Module:
        """Adds to an encoder whatever the problem has beyond its head."""
        return model

    def write_files(self, folder: Path, config: EncoderConfig) -> Mapping[str, Any]:
        """What `model/` needs of its own. Returns further keys for config.json."""
        return {}

    # Training and scoring

    def pack_for_loss(self, examples: Examples, shape: Shape) -> Packed:
        return pack(examples, shape, self.loss_sections(examples, shape), self.tokenizer.special.pad)

    def pack_for_outputs(self, examples: Examples) -> Packed:
        shape = exact_shape(examples)
        return pack(examples, shape, self.output_sections(examples, shape), self.tokenizer.special.pad)

    @abstractmethod
    def loss_sections(self, examples: Examples, shape: Shape) -> Mapping[str, Section]:
        """What `loss` reads beside the tokens. Their sizes follow from `shape` alone."""

    def output_sections(self, examples: Examples, shape: Shape) -> Mapping[str, Section]:
        """What `outputs` reads beside the tokens."""
        return {}

    def weight(self, examples: Examples) -> np.ndarray:
        """For each example, how many items it adds to the mean that the loss is."""
        return np.ones(examples.count, np.int64)

    @abstractmethod
    def outputs(self, model: nn.Module, batch: Packed) -> Tensor:
        """In fp32. Those of several batches without filler can be joined."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Packed) -> Tensor:
        """It runs in a CUDA graph, so it may neither wait for the GPU nor have shapes that depend on values."""

    @property
    @abstractmethod
    def metric(self) -> str:
        """The one of `score`'s that chooses the best model."""

    @abstractmethod
    def score(self, examples: Examples, outputs: Tensor) -> Scores:
        """With `loss` among the metrics."""

    # Predicting

    @abstractmethod
    def rows_to_predict(self, part: Part) -> Iterator[Row]: ...

    @abstractmethod
    def prepare(self, rows: Sequence[Row]) -> Examples: ...

    @abstractmethod
    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Iterable[Mapping[str, Any]]:
        """One for each row."""

    def arrays(self, outputs: Tensor) -> Tensor:
        """The answers as numbers, where it `gives_arrays`."""
        return outputs


def name_parts(parts: Sequence[Part]) -> str:
    return parts[0].name + (f" and {len(parts) - 1:,} more" if len(parts) > 1 else "")


def join_examples(chunks: Iterable[Examples], parts: Sequence[Part]) -> Examples:
    found = list(chunks)
    if not found:
        raise UserError(f"{name_parts(parts)} holds no examples; name a file with some")
    return Examples.join(found)


def rounded(values: Tensor) -> Any:
    """As lists of numbers that print no more digits than fp32 has."""
    return values.double().round(decimals=7).tolist()
