"""What a run asks of a task. All else, from resuming to the plot, is the run's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple

from torch import Tensor, nn

from bert_engine.config.run import C
from bert_engine.data.fingerprints import Fingerprints
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.training.folder import RunFolder
from bert_engine.training.steps import MicroBatch, Step, Validator

Report = Callable[[str], None]
WeightFiles = dict[str, dict[str, Tensor]]  # by their path within the model's folder


class Scores(NamedTuple):
    metrics: dict[str, float]  # `valid_loss`, and others that start with `valid_`
    details: Sequence[str] = ()  # lines for the closing report, should this be the model that is kept


class Task(ABC, Generic[C]):
    """Its batches, head, loss, metrics and export. Each process has one."""

    metric: str | None = None  # chooses the best model: the highest, or the lowest if it ends in `loss`
    chance_loss = 0.0  # of a blind guess; a loss has diverged once it is far above both this and the first
    counts_examples = False  # its rows are examples, whose rate is logged
    looks_ahead = False  # it reads `Step.batches`

    def __init__(self, config: C, fingerprints: Fingerprints) -> None:
        self.config = config  # `train.steps` may be None here: the run fills it in, with `steps_for`
        self.fingerprints = fingerprints

    @classmethod
    def default_seq_length(cls, folder: Path) -> int | None:
        """What the model in `folder`, a source or a template, is meant for, where that is not the config's default."""
        return None

    @classmethod
    @abstractmethod
    def begin(
        cls, config: C, source: Pretrained | None, folder: RunFolder, report: Report
    ) -> "tuple[Task[C], nn.Module]":
        """Once in a run's life, in the first process: reads the data, makes the model, and writes the template.

        The template comes last, so that a refusal leaves no run behind. torch's CPU generator is seeded.
        """

    @classmethod
    @abstractmethod
    def reopen(cls, config: C, folder: RunFolder, fingerprints: Fingerprints, report: Report) -> "Task[C]":
        """On resuming and in the other processes: from the data and the template, with no need of the source.

        Refuses other data than `fingerprints` tell of. The first process is done before the others start.
        """

    @abstractmethod
    def new_model(self) -> nn.Module:
        """As the template describes it. Its weights are replaced, by a checkpoint's or the first process's."""

    @classmethod
    @abstractmethod
    def export(cls, template: Path, state: Mapping[str, Tensor]) -> WeightFiles:
        """The model's state dict as Hugging Face has it. With the template's files, that is `model/`."""

    @abstractmethod
    def steps_for(self, epochs: float) -> int: ...

    def rows(self, step: int) -> int:
        """Those of a step, counted from 0, over all processes."""
        return self.config.train.batch_size

    @abstractmethod
    def batch(self, step: int, rows: range) -> MicroBatch:
        """Some of a step's rows, as a function of the seed and the arguments alone. A thread calls it ahead of time."""

    @abstractmethod
    def train(self, step: Step) -> None:
        """Calls `step.learn` once for each micro-batch that iterating over `step` gives."""

    @abstractmethod
    def validate(self, validator: Validator) -> Scores:
        """Every process calls it, and gets the same."""

    @abstractmethod
    def describe_length(self) -> str:
        """As in "939 steps of 32 examples, 3.00 epochs"."""

    def describe_scores(self, metrics: Mapping[str, float]) -> str:
        return "validation " + "  ".join(f"{name.removeprefix('valid_')} {v:.4f}" for name, v in metrics.items())

    def opening_lines(self) -> Iterable[str]:
        return ()

    def closing_lines(self, model: Any) -> Iterable[str]:
        """In the first process, with the last step's model in evaluation."""
        return ()
