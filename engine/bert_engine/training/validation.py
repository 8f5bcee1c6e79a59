"""A run's validations, and the choice of the model to keep."""

from collections.abc import Iterator

from torch import Tensor

from bert_engine.inference.predictor import Predictor
from bert_engine.metrics import Scores
from bert_engine.runtime.engine import Engine
from bert_engine.runtime.precision import without_fp8
from bert_engine.training.checkpoints.best import Best
from bert_engine.training.checkpoints.notes import Progress
from bert_engine.training.checkpoints.weights import trained_state
from bert_engine.training.datasets.base import TrainingData
from bert_engine.training.folder import RunFolder
from bert_engine.training.health import Health
from bert_engine.training.logging.journal import Journal
from bert_engine.training.signals import StopRequests


class Validation:
    """Every process makes the same calls, and comes to the same choice."""

    def __init__(
        self, data: TrainingData, trainer: Engine, folder: RunFolder, stop: StopRequests, progress: Progress
    ) -> None:
        self._data, self._trainer, self._task = data, trainer, data.task
        train, world = data.config.train, trainer.world
        rows = data.validation_batches * min(train.micro_batch_size, train.batch_size)
        self._predictor = Predictor(data.task, trainer.module, world, trainer.evaluating, rows, stop)
        self._scores: Scores | None = None
        self.last_step = progress.validated_step
        self.best: Best | None = None
        if data.task.metric and train.keep_best:
            best = self.best = Best(f"valid_{data.task.metric}", trainer.module, folder, holds_weights=world.is_main)
            world.on_all(lambda: best.restore(progress.best, trainer.steps))

    def run(self, journal: Journal, health: Health, logs: bool = True) -> None:
        journal.catch_up()
        step, scores = self._trainer.steps, self._score()
        if logs:
            journal.add_validation(step, {**scores.metrics, **self._beside_fp8()})
        health.add_validation(step, scores.metrics["valid_loss"], may_overfit=self._task.metric is not None)
        if self.best and step and not health.is_ruined:
            self.best.consider(step, scores)
        self.last_step, self._scores = step, scores

    def kept_weights(self) -> dict[str, Tensor]:
        return self.best.weights() if self.best else trained_state(self._trainer.module)

    def report(self) -> Iterator[str]:
        """Yields the closing lines on the model that is kept."""
        if self.best and (found := self.best.found):
            yield f"Keeping the best model, that of step {found.step}: {self._data.describe_scores(found.metrics)}"
            yield from found.details
        elif self._scores and self._task.metric:
            yield f"Keeping the last step's model: {self._data.describe_scores(self._scores.metrics)}"
            yield from self._scores.details
        if self._scores and 0 < self._task.chance_loss < self._scores.metrics["valid_loss"]:
            yield (
                f"Warning: the validation loss is above the {self._task.chance_loss:.4f} of a blind guess. "
                "The learning rate may be too high, or the run too short"
            )

    def _score(self) -> Scores:
        metrics, details = self._predictor.score(self._data.valid)
        return Scores({f"valid_{name}": value for name, value in metrics.items()}, details)

    def _beside_fp8(self) -> dict[str, float]:
        """Returns what the same weights score without FP8's rounding, as `model/` will."""
        if self._trainer.precision != "fp8":
            return {}
        with without_fp8(self._trainer.module):
            return {"valid_loss_bf16": self._score().metrics["valid_loss"]}
