"""A task is a reader, a head, a loss and metrics. Training and prediction are each written once, against this."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor, nn

from bert_engine.config.run import TaskConfig
from bert_engine.data.batches import BatchShape, PackedBatch, Padded
from bert_engine.data.config import DataConfig, ReadingConfig
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.framing import Framer
from bert_engine.data.examples.holdout import copy_keys
from bert_engine.data.examples.packing import exact_shape, pack
from bert_engine.data.files import Part
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.metrics import Scores
from bert_engine.metrics.mistakes import Analysis
from bert_engine.models.config import EncoderConfig, HeadKind
from bert_engine.models.huggingface.folders import WEIGHTS_FILE
from bert_engine.models.huggingface.hf_weights import as_hugging_face
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.errors import Report, UserError
from bert_engine.tasks.answers import Answers

T = TypeVar("T", bound=TaskConfig)
Row = Sequence[Any]  # the cells that an example is made from
WeightFiles = dict[str, dict[str, Tensor]]  # by their path within the model's folder

# The keys of `data` that only some tasks take.
PRETRAINING_KEYS = ("documents", "vocab_size", "vocab_type", "mask_ratio", "valid_mask_ratio", "whole_word_mask")
TABLE_KEYS = ("label_column", "group_column", "ignore_columns", "fold")
_LARGEST_TIE = 0.25  # of all examples
_OPTIONAL_KEYS = (*PRETRAINING_KEYS, *TABLE_KEYS, "pair_column", "sentence_column", "weight_column", "skip_labels")


class SourceModel(NamedTuple):
    """The model that a task is given, and the labels of its head if that is of the task's kind."""

    name: str = "the new model"
    folder: Path | None = None
    labels: tuple[str, ...] = ()
    problem_type: str | None = None

    @classmethod
    def of(cls, source: Pretrained | None, head: HeadKind) -> "SourceModel":
        if source is None:
            return cls()
        has = source.config
        return cls(source.name, source.folder, *((has.labels, has.problem_type) if has.head == head else ((), None)))


class LoadedModel(Protocol):
    """Another model, which a task may consult while it reads: a teacher, or the first stage of a search."""

    task: "Task[Any]"

    def outputs(self, data: Any) -> Tensor: ...


@dataclass(eq=False)
class Task(ABC, Generic[T]):
    """No method changes it, so that several threads may use one."""

    config: T
    data: ReadingConfig
    tokenizer: Tokenizer
    source: SourceModel
    report: Report
    batch_size: int = 32  # of the run, for a loss that depends on it
    trains: bool = False  # its labels come from `learn`, and not from `source`
    load: Callable[[str, Mapping[str, Any]], LoadedModel] | None = None  # by name and dotted keys, on the same device

    head: ClassVar[HeadKind]
    # The keys that have an effect on a loaded model: on its predictions, and only on its scores.
    prediction_keys: ClassVar[tuple[str, ...]] = ()
    evaluation_keys: ClassVar[tuple[str, ...]] = ()
    # Likewise, but a model does not keep what its run had for these.
    unstored_prediction_keys: ClassVar[tuple[str, ...]] = ()
    unstored_evaluation_keys: ClassVar[tuple[str, ...]] = ()
    data_keys: ClassVar[tuple[str, ...]] = (*TABLE_KEYS, "pair_column")  # those of the optional ones that it takes

    def __post_init__(self) -> None:
        self.framer = Framer(self.tokenizer, self.data.seq_length)
        self.keeps_head = False  # whether the source can do this task as it is, as with a head for these labels

    @classmethod
    def for_model(cls, folder: Path | None) -> "type[Task[Any]]":
        """Returns the class that serves the model in `folder`, where a task has models with different heads."""
        return cls

    def load_other(self, key: str, name: str, keys: Mapping[str, Any]) -> LoadedModel:
        """Loads the model that the config's `key` names."""
        assert self.load
        try:
            return self.load(name, keys)
        except UserError as error:
            raise UserError(f"{key}: {error}") from None

    @classmethod
    def default_seq_length(cls, folder: Path) -> int | None:
        """Returns the length that the files of the model in `folder` name for this use, if they do."""
        return None

    def idle_keys(self) -> dict[str, str]:
        """Returns the keys that can have no effect, given what it has learned, each with the words that say why."""
        return {f"data.{key}": f"in the task {self.config.name}" for key in _OPTIONAL_KEYS if key not in self.data_keys}

    def check_keys(self, parts: Sequence[Part], given: Collection[str]) -> None:
        """Refuses those of the keys `given` to a loaded model that have no effect when it reads `parts`."""

    def check_keys_on(self, data: Any, given: Collection[str]) -> None:
        """Refuses those of the keys `given` to a loaded model that have no effect on what it has read."""

    def refuse_idle_keys(self, given: Collection[str] | None = None) -> None:
        """A key at its default does not count as given, since a run's own config.yaml spells out every key."""
        for key, why in self.idle_keys().items():
            section, _, name = key.partition(".")
            settings, schema = (self.config, type(self.config)) if section == "task" else (self.data, DataConfig)
            default = schema.model_fields[name].default
            if (given is None or key in given) and getattr(settings, name, default) != default:
                raise UserError(f"{key} has no effect {why}; leave it out")

    def learned_keys(self) -> dict[str, Any]:
        """Returns values for some of `prediction_keys`, which `model/` keeps in place of the config's."""
        return {}

    # The reader

    def learn(self, parts: Sequence[Part]) -> "tuple[Task[T], Any]":
        """Reads training data. Returns a task that has what it learned of them, such as the labels, and the data."""
        return self, self.read(parts)

    def learn_sets(self, entries: Sequence[Sequence[Part]]) -> "tuple[Task[T], Any]":
        """Takes the parts of each entry of `data.train`. A task that keeps them apart gives a column `sets`."""
        return self.learn([part for parts in entries for part in parts])

    @abstractmethod
    def read(self, parts: Sequence[Part]) -> Any:
        """Returns labelled rows for `pack` and `score`, which are `Examples` for all tasks but masked LM."""

    def join(self, chunks: Iterable[Examples], parts: Sequence[Part]) -> Examples:
        """Joins all that was read from `parts`, and reports the texts that were cut."""
        if not (found := list(chunks)):
            raise UserError(f"{name_parts(parts)} holds no examples; name a file with some")
        examples = Examples.join(found)
        self.report_cuts(name_parts(parts), int(examples.pop("cut").values.sum()))
        return examples

    def report_cuts(self, where: str, count: int) -> None:
        if count:
            texts = "1 text was" if count == 1 else f"{count:,} texts were"
            self.report(f"{where}: {texts} cut to the {self.framer.limit} tokens of data.seq_length")

    def classes(self, examples: Examples) -> Ragged:
        """Returns those of each example, all of which a held-out sample should have."""
        return Ragged.cut(np.zeros(examples.count, np.int32))

    @property
    def has_one_class_a_row(self) -> bool:
        """Whether a sample with only one of the `classes` would give a constant guess a perfect score."""
        return False

    def identities(self, examples: Examples) -> Ragged | None:
        """Returns keys for each example. One that shares a key with a training example tells nothing by its score.

        None stands for a validation set that is not made of rows.
        """
        ids = examples["ids"]
        return copy_keys(ids, ids.lengths, self.tokenizer.special.unk).beside(examples.get("groups"))

    def groups(self, examples: Examples) -> Ragged:
        """Returns keys for each example. Those that share one stay on one side of a held-out split.

        By default they are its first sequence, which is the query where it has several, and its columns `groups` and
        `ties`. A tie that a large part of the examples has, as a topic does, is passed over.
        """
        ids, lengths = examples["ids"], examples["lengths"]
        keys = copy_keys(ids, lengths.values[lengths.offsets[:-1]], self.tokenizer.special.unk)
        keys = keys.beside(examples.get("groups"))
        if (ties := examples.get("ties")) is None:
            return keys
        _, which, counts = np.unique(ties.values, return_inverse=True, return_counts=True)
        kept = counts[which] <= _LARGEST_TIE * examples.count
        return keys.beside(Ragged.cut(ties.values[kept], np.bincount(ties.owners[kept], minlength=examples.count)))

    def fitted(self, train: Examples) -> "Task[T]":
        """Returns a task that has what follows from the examples that are trained on, such as the classes' weights."""
        return self

    @abstractmethod
    def describe(self) -> str:
        """Says what is learned, as in "one of 77 classes"."""

    # The head

    @abstractmethod
    def with_head(self, config: EncoderConfig) -> EncoderConfig: ...

    def complete(self, model: Any, hidden: int) -> nn.Module:
        """Adds to an encoder whatever the task has beyond its head."""
        return model

    def fit_kept_head(self, model: Any, sample: Examples, outputs_of: Callable[[Any], Tensor]) -> None:
        """Suits the source's head to a sample of the training examples, before the first step."""

    def write_files(self, folder: Path, config: EncoderConfig) -> Mapping[str, Any]:
        """Writes what `model/` needs of the task's own, but for weights. Returns further keys for config.json."""
        return {}

    def saved_length(self, config: EncoderConfig) -> int:
        """Returns the length at which the exported tokenizer cuts a text."""
        return self.data.seq_length

    @classmethod
    def finished(cls, template: Path, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Returns the trained weights as they are handed out, in the model and in an adapter alike."""
        return state

    @classmethod
    def export(cls, template: Path, state: Mapping[str, Tensor]) -> WeightFiles:
        """Returns a state dict as Hugging Face has it. With the template's files, that is `model/`."""
        return {WEIGHTS_FILE: as_hugging_face(state, Pretrained.find(template).config)}

    # The loss

    def pack_for_loss(self, examples: Examples, shape: BatchShape) -> PackedBatch:
        return pack(examples, shape, self.loss_tensors(examples, shape), self.tokenizer.special.pad)

    def loss_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        """Returns what `loss` reads beside the tokens. Their sizes follow from `shape` alone."""
        return {}

    def weight(self, examples: Examples) -> np.ndarray:
        """Returns for each example how many items it adds to the mean that the loss is."""
        return np.ones(examples.count, np.int64)

    @abstractmethod
    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        """It runs in a CUDA graph, so it may neither wait for the GPU nor have shapes that depend on values."""

    @property
    def chance_loss(self) -> float:
        """That of a blind guess, or 0. A loss has diverged once it is far above both this and the first."""
        return 0.0

    def joint_width(self, model: Any) -> int | None:
        """Returns None unless an example's loss depends on its whole batch, and then the width of `outputs`.

        Such a task has a row of outputs for each sequence, and a `joint_loss`.
        """
        return None

    def joint_loss(self, examples: Examples, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss of a batch that took several micro-batches or processes, and its gradient by `outputs`."""
        raise NotImplementedError

    # The metrics

    def pack(self, data: Any, rows: range, shape: BatchShape | None = None) -> PackedBatch:
        """Packs some rows of what `read` or `prepare` gave, for `outputs`."""
        examples = data if len(rows) == data.count else data.take(rows)
        shape = shape or exact_shape(examples)
        return pack(examples, shape, self.output_tensors(examples, shape), self.tokenizer.special.pad)

    def output_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        """Returns what `outputs` reads beside the tokens."""
        return {}

    @abstractmethod
    def outputs(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        """Returns fp32 rows. Those of several batches without filler can be joined."""

    @property
    @abstractmethod
    def metric(self) -> str | None:
        """The one of `score`'s that chooses the best model: the highest, or the lowest if it ends in `loss`."""

    def metric_for(self, valid: Any) -> str | None:
        """Returns `metric`, unless that depends on the kind of validation data."""
        return self.metric

    def tie_margin(self, valid: Any) -> float:
        """Returns by how much two values of `metric_for` must differ for the better to win, whatever the loss."""
        return 0

    def source_competes(self, metrics: Mapping[str, float]) -> bool:
        """Returns whether the source, with these scores before the first step, may end as the best model."""
        return self.keeps_head

    @abstractmethod
    def score(self, data: Any, outputs: Tensor) -> Scores:
        """Returns the metrics, with `loss` among them."""

    def evaluate(self, data: Any, outputs_of: Callable[[Any], Tensor]) -> Scores:
        """Runs the model on what `read` gave, and scores it. A task may do that in pieces."""
        return self.score(data, outputs_of(data))

    def analyse(self, data: Any, outputs: Tensor) -> Analysis | None:
        """Returns the mistakes, from the `outputs` of its scores. It needs the examples' `SHOWN_COLUMNS`."""
        return None

    # Predictions

    def with_columns(self, **columns: str) -> "Task[T]":
        """Returns a copy that reads other columns. A new task would read the model's files, which may have changed."""
        task = copy.copy(self)
        task.data = self.data.model_copy(update=columns)
        return task

    def with_texts(self, count: int) -> "Task[T]":
        """Returns this task for rows that a program gives as `count` texts each, without naming columns."""
        if count == (2 if self.data.pair_column and "data.pair_column" in self.prediction_keys else 1):
            return self
        if count == 2 and "data.pair_column" in self.prediction_keys:
            if "pair_column" in self.data.model_fields_set:  # A run has stored that it had none.
                raise UserError(
                    f"{self.source.name} was trained on single texts, and got two for each row; give it one, or "
                    "load it with a data.pair_column"
                )
            return self.with_columns(pair_column="pair")
        wanted = "a pair of texts, as a tuple," if count == 1 else "one text"
        raise UserError(f"{self.source.name} takes {wanted} for each row; got {count} text{'s' * (count != 1)}")

    def text_choices(self) -> Sequence[str]:
        """Returns the columns that may hold the texts to predict for, unless a key names one. The first one counts."""
        return (self.data.text_column, *["text"] * ((self.data.pair_column or "").casefold() != "text"))

    @abstractmethod
    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        """Yields what `prepare` takes for every row of `part`, followed by its cells of the columns in `keep`."""

    @abstractmethod
    def prepare(self, rows: Sequence[Row]) -> Examples:
        """Tokenizes rows that have no labels. It passes over any further cells."""

    @abstractmethod
    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        """Returns one for each row, from outputs on the host."""


def name_parts(parts: Sequence[Part]) -> str:
    return parts[0].name + (f" and {len(parts) - 1:,} more" if len(parts) > 1 else "")
