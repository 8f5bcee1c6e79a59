"""The training loop: steps, with validation and checkpoints at their intervals."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

from torch import Tensor

from bert_engine.inference.predictor import Predictor
from bert_engine.metrics import Scores
from bert_engine.runtime.distributed.world import PeerTimeout
from bert_engine.runtime.engine import Engine
from bert_engine.runtime.precision import without_fp8
from bert_engine.runtime.reports import Diverged
from bert_engine.support.errors import UserError
from bert_engine.training.checkpoints.best import Best
from bert_engine.training.checkpoints.notes import Notes, Progress
from bert_engine.training.checkpoints.resume import decay_start
from bert_engine.training.checkpoints.weights import trained_state
from bert_engine.training.datasets.base import TrainingData
from bert_engine.training.folder import RunFolder
from bert_engine.training.health import Health
from bert_engine.training.logging.display import Display
from bert_engine.training.logging.journal import Journal
from bert_engine.training.logging.logs import Logs
from bert_engine.training.planning import Plan
from bert_engine.training.signals import Stopped, StopRequests
from bert_engine.training.steps import Stepper

_SECONDS_BETWEEN_PLOTS = 60


class Loop:
    """Every process runs it, and makes the same calls in the same order."""

    def __init__(
        self, plan: Plan, data: TrainingData, trainer: Engine, folder: RunFolder, stop: StopRequests, display: Display
    ) -> None:
        self._plan, self._data, self._trainer, self._folder, self._display = plan, data, trainer, folder, display
        config, progress, world = plan.config, plan.notes.progress, trainer.world
        self._config, self._world = config, world
        self._stepper = Stepper(data, trainer, stop)
        self._task = task = data.task
        rows = data.validation_batches * min(config.train.micro_batch_size, config.train.batch_size)
        self._predictor = Predictor(task, trainer.module, world, trainer.evaluating, rows, stop)
        self._valid_every, self._save_every = map(
            self._in_steps, (config.train.valid_every, config.train.checkpoint_every)
        )
        self._decay_start = decay_start(config.engine, config.total_steps)
        self._best: Best | None = None
        if task.metric and config.train.keep_best:
            best = self._best = Best(f"valid_{task.metric}", trainer.module, folder, holds_weights=world.is_main)
            world.on_all(lambda: best.restore(progress.best, trainer.steps))
        self._health = Health(config.total_steps, config.engine.optimizer.lr, task.chance_loss, progress.first_loss)
        self._logs = Logs(config, folder, trainer.steps, display.say) if world.is_main else None
        self._journal = Journal(data, trainer.device, display, self._logs, self._health, progress.seconds)
        self._validated_step, self._saved_step = progress.validated_step, trainer.steps
        self._scores: Scores | None = None
        self._plotted_at = time.monotonic()

    def run(self, finish: Callable[[dict[str, Tensor]], None]) -> None:
        """To the last step and its checkpoint. The first process then calls `finish` with the weights to keep."""
        outcome = "FAILED"
        try:
            with self._display.training(self._trainer.steps, self._config.total_steps):
                self._train()
            self._on_folder(lambda: self._finish_and_plot(finish))
            outcome = "FINISHED"
        except Stopped as stop:
            self._trainer.abandon_step()
            self._save(even_if_wild=True)
            self._plot()
            self._display.say(f"Stopped by {stop}. {self._describe_last_checkpoint()}")
            outcome = "KILLED"
            raise
        except Diverged as error:
            self._journal.catch_up()
            self._plot()
            raise Diverged(f"{error}. {self._describe_last_checkpoint()}") from None
        finally:
            if self._logs:
                self._logs.close(outcome)

    def report(self) -> Iterator[str]:
        """On the model that is kept."""
        if self._best and (found := self._best.found):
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

    def _train(self) -> None:
        journal, health = self._journal, self._health
        self._make_up_for_validation()
        with self._stepper.steps() as steps:
            journal.restart_clock()
            for step in steps:
                journal.add(step)
                # A vote, since each process reads its reports when its own device is done with them.
                if self._world.any(health.failure is not None):
                    journal.catch_up()
                    raise health.failure or Diverged("the loss has diverged")
                validates = self._is_due(self._valid_every)
                saves = self._is_due(self._save_every) or self._trainer.steps == self._decay_start
                if validates:
                    self._validate()
                if saves:
                    self._save()
                if validates or saves:
                    journal.restart_clock()
        health.check_end()

    def _in_steps(self, interval: int | Literal["epoch"]) -> int:
        return self._data.steps_for(1) if interval == "epoch" else interval

    def _is_due(self, interval: int) -> bool:
        return self._trainer.steps % interval == 0 or self._trainer.steps == self._config.total_steps

    def _make_up_for_validation(self) -> None:
        """A trained model's before its first step, or the one that a stop broke off."""
        step = self._trainer.steps
        if not (self._is_due(self._valid_every) if step else self._config.model.init_from):
            return
        logged = self._world.any(bool(self._logs and self._logs.validated))
        if not logged or (self._best and self._validated_step != step):
            self._validate(logs=not logged)

    def _validate(self, logs: bool = True) -> None:
        self._journal.catch_up()
        step, scores = self._trainer.steps, self._score()
        if logs:
            self._journal.add_validation(step, {**scores.metrics, **self._beside_fp8()})
        self._health.add_validation(step, scores.metrics["valid_loss"], may_overfit=self._task.metric is not None)
        if self._best and step and not self._health.is_ruined:
            self._best.consider(step, scores)
        self._validated_step, self._scores = step, scores

    def _score(self) -> Scores:
        metrics, details = self._predictor.score(self._data.valid)
        return Scores({f"valid_{name}": value for name, value in metrics.items()}, details)

    def _beside_fp8(self) -> dict[str, float]:
        """What the same weights score without FP8's rounding, as `model/` will."""
        if self._trainer.precision != "fp8":
            return {}
        with without_fp8(self._trainer.module):
            return {"valid_loss_bf16": self._score().metrics["valid_loss"]}

    def _save(self, even_if_wild: bool = False) -> None:
        """Not while the loss is out of bounds: such checkpoints would push out the good ones."""
        self._journal.catch_up()
        step, health, best = self._trainer.steps, self._health, self._best
        if step == self._saved_step or health.is_ruined or (health.is_wild and not even_if_wild):
            return
        self._on_folder(lambda: self._before_checkpoint(step))
        progress = Progress(
            self._journal.seconds, health.first_loss, self._validated_step, best.found if best else None
        )
        self._write_checkpoint(step, replace(self._plan.notes, progress=progress))
        self._saved_step = step
        if not health.is_wild:
            self._on_folder(lambda: self._prune(step))
        if self._world.any(time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS):
            self._plot()

    def _write_checkpoint(self, step: int, notes: Notes) -> None:
        """Once more if the folder was moved meanwhile."""
        try:
            self._trainer.save_checkpoint(self._folder.checkpoint(step), notes.as_json(), frozen=False)
        except UserError as error:
            if isinstance(error, PeerTimeout) or not self._world.on_main(
                lambda: self._folder.follow(self._display.say)
            ):
                raise
            self._write_checkpoint(step, notes)

    def _before_checkpoint(self, step: int) -> None:
        if self._logs:
            self._logs.sync()
        if self._best:
            self._best.save(step)

    def _prune(self, step: int) -> None:
        self._folder.prune(step, self._config.train.keep_checkpoints, self._decay_start)
        if self._best:
            self._best.prune()

    def _finish_and_plot(self, finish: Callable[[dict[str, Tensor]], None]) -> None:
        """At once, since the one mostly waits for the disk."""
        with ThreadPoolExecutor(1) as pool:
            if self._logs:
                pool.submit(self._logs.plot)
            finish(self._best.weights() if self._best else trained_state(self._trainer.module))

    def _plot(self) -> None:
        self._on_folder(self._logs.plot if self._logs else lambda: None)
        self._plotted_at = time.monotonic()

    def _on_folder(self, action: Callable[[], None]) -> None:
        """In the first process. The others wait, since torchrun ends them all once one has exited with an error."""

        def wherever_it_is() -> None:
            self._folder.follow(self._display.say)
            action()

        self._world.on_main(wherever_it_is)

    def _describe_last_checkpoint(self) -> str:
        if not self._saved_step:
            return "There is no checkpoint yet"
        return f"The run is saved at step {self._saved_step}, in {self._folder.checkpoint(self._saved_step)}"
