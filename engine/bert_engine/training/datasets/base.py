"""What the loop asks of a run's data. Each process has one `TrainingData`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from bert_engine.config.run import RunConfig
from bert_engine.data.batches import PackedBatch
from bert_engine.data.examples.examples import Examples
from bert_engine.data.fingerprints import Fingerprints
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.inference.predictor import Predictor
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.errors import Report
from bert_engine.tasks.base import Task


class Opening(NamedTuple):
    """All that a run's data is opened with."""

    config: RunConfig
    folder: Path  # the run's
    source: Pretrained | None  # that of `model.init_from`, or the template of a run that has begun
    tokenizer: Tokenizer | None  # that of `source`, where it has been loaded
    resuming: Fingerprints | None  # of the data that the run began with; any other is refused
    report: Report


class TrainingData(ABC):
    config: RunConfig  # `train.steps` may be None at first: the run fills it in, with `steps_for`
    task: Task[Any]  # with what it has learned of the data
    unit = "tokens"  # whose rate is shown
    validation_batches = 1  # micro-batches at once, which need less memory than one that is kept for backward
    is_in_memory = False  # so that no batch waits for a disk
    looks_ahead = False  # it has to `balance` a step's batches

    @property
    @abstractmethod
    def fingerprints(self) -> Fingerprints: ...

    @property
    @abstractmethod
    def valid(self) -> Any:
        """The validation set, as `task.read` gives one."""

    @property
    def metric(self) -> str | None:
        """The one that chooses the best model, if any does."""
        return self.config.train.best_metric or self.task.metric

    @property
    def tie_margin(self) -> float:
        """Values of `metric` that differ by less are a tie, which the loss decides."""
        return 0

    @abstractmethod
    def keep(self) -> None:
        """Leaves the tokenized data where the other processes and a resumed run find it."""

    @abstractmethod
    def steps_for(self, epochs: float) -> int: ...

    def rows(self, step: int) -> int:
        """Returns the number of rows in a step, counted from 0, over all processes."""
        return self.config.train.batch_size

    @abstractmethod
    def batch(self, step: int, rows: range) -> PackedBatch:
        """Returns some of a step's rows, as a function of the seed and the arguments alone. A thread may call it."""

    def examples(self, step: int) -> Examples:
        """Returns all of a step's, for a task with a joint loss."""
        raise NotImplementedError

    def balance(self, batches: Sequence[PackedBatch], gather: Callable[[Any], list[Any]]) -> None:
        """Edits this process's batches of one step, by what `gather` tells of the others'."""
        raise NotImplementedError

    def initialize(self, model: nn.Module) -> None:  # noqa: B027
        """Sets those weights of a new model that follow from the data."""

    def fit_kept_head(self, model: nn.Module) -> None:  # noqa: B027
        """Suits the source's head to the data. The model is still on the CPU."""

    @abstractmethod
    def describe_length(self) -> str:
        """As in "939 steps of 32 examples, 3.00 epochs"."""

    def describe_scores(self, metrics: Mapping[str, float]) -> str:
        return "validation " + "  ".join(f"{name.removeprefix('valid_')} {v:.4f}" for name, v in metrics.items())

    @abstractmethod
    def opening_lines(self) -> Iterable[str]: ...

    def closing_lines(self, predictor: Predictor) -> Iterable[str]:
        """Yields lines about the last step's model, in the first process alone."""
        return ()
