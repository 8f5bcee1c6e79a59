"""A run's validations, and the choice of the model to keep."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from bert_engine.inference.predictor import Predictor
from bert_engine.inference.report import write_report
from bert_engine.metrics import Scores
from bert_engine.runtime.engine import Engine
from bert_engine.runtime.precision import without_fp8
from bert_engine.support.errors import UserError
from bert_engine.training.checkpoints.best import Best
from bert_engine.training.checkpoints.notes import Progress
from bert_engine.training.datasets.base import TrainingData
from bert_engine.training.folder import RunFolder
from bert_engine.training.health import Health
from bert_engine.training.logging.journal import Journal
from bert_engine.training.signals import StopRequests

Callback = Callable[[dict[str, float]], object]  # A true result ends the run.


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
        self._folder, self._has_mistakes = folder, False
        self.last_step, self.tuned = progress.validated_step, progress.tuned
        self.best: Best | None = None
        if data.metric and train.keep_best:
            best = self.best = Best(f"valid_{data.metric}", data.tie_margin, trainer, folder)
            world.on_all(lambda: best.restore(progress.best, trainer.steps))

    def run(self, journal: Journal, health: Health, logs: bool = True) -> None:
        journal.catch_up()
        step, scores = self._trainer.steps, self._score()
        kept = self._without_fp8() if self._trainer.precision == "fp8" else scores
        if logs:
            beside = {} if kept is scores else {"valid_loss_bf16": kept.metrics["valid_loss"]}
            journal.add_validation(step, {**(kept if self._data.metric else scores).metrics, **beside})
        health.add_validation(step, scores.metrics["valid_loss"], may_overfit=self._task.metric is not None)
        if self.best and not health.is_nonfinite and (step or self._source_competes(kept)):
            self.best.consider(step, kept)
        self.last_step, self._scores, self.tuned = step, kept, dict(kept.tuned)

    def reason_to_end(self, interval: int, callback: Callback | None) -> str | None:
        """Returns why the run ends after the validation that has just run, if it does."""
        step, world, patience = self._trainer.steps, self._trainer.world, self._data.config.train.patience
        if callback and self._scores:
            metrics = {"step": step, **self._scores.metrics}
            if world.on_main(lambda: _is_true(callback(metrics))):
                return "the callback has asked for that"
        if patience and self.best and self.best.found and step - self.best.found.step >= patience * interval:
            return f"{self._data.metric} has not improved since step {self.best.found.step}"
        return None

    def kept_weights(self) -> dict[str, Tensor]:
        return self.best.weights() if self.best else self._trainer.trained_weights()

    def kept_keys(self) -> dict[str, Any]:
        """Returns those that the validation of the kept model chose."""
        return self.best.found.tuned if self.best and self.best.found else self.tuned

    def write_mistakes(self) -> None:
        """Writes those of the kept model. The examples of a run that release 2 began do not know their lines."""
        kept, valid = self.best if self.best and self.best.found else self._scores, self._data.valid
        if (
            kept
            and kept.outputs is not None
            and "origin" in valid
            and (found := self._task.analyse(valid, kept.outputs))
        ):
            write_report(self._folder.report, found)
            self._has_mistakes = True

    def report(self) -> Iterator[str]:
        """Yields the closing lines on the model that is kept."""
        found = self.best.found if self.best else None
        kept = found or self._scores
        if kept is None:
            return
        if self._data.metric:
            which = f"the best model, that of step {found.step}" if found else "the last step's model"
            yield f"Keeping {which}: {self._data.describe_scores(kept.metrics)}"
            yield from kept.details
        if self._has_mistakes:
            yield f"Its mistakes on the validation set are in {self._folder.report}"
        if found and not found.step:
            yield (
                f"The source model won: no step of training had a better {self._data.metric}, so model/ has the "
                "source's weights. A lower engine.optimizer.lr or more examples may do better"
            )
        elif 0 < self._task.chance_loss < kept.metrics["valid_loss"]:
            yield (
                f"Warning: the validation loss is above the {self._task.chance_loss:.4f} of a blind guess. "
                "The learning rate may be too high or the run too short, or the model has learned its examples by heart"
            )

    def _source_competes(self, scores: Scores) -> bool:
        """Only the first process has seen the source."""
        metrics = {name.removeprefix("valid_"): value for name, value in scores.metrics.items()}
        return self._trainer.world.any(self._trainer.world.is_main and self._task.source_competes(metrics))

    def _score(self) -> Scores:
        scores, metric = self._predictor.score(self._data.valid), self._data.metric
        if metric and metric not in scores.metrics:
            raise UserError(f"train.best_metric must be one of {', '.join(scores.metrics)}; got {metric!r:.60}")
        return scores._replace(metrics={f"valid_{name}": value for name, value in scores.metrics.items()})

    def _without_fp8(self) -> Scores:
        """Returns what the same weights score without FP8's rounding, as `model/` will."""
        with without_fp8(self._trainer.module):
            return self._score()


def _is_true(result: object) -> bool:
    """A callback that only logs may return anything, as `file.write` does a count."""
    return isinstance(result, bool | np.bool_) and bool(result)
