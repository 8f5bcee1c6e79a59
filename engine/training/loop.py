"""The training loop: steps, with validation and checkpoints at their intervals."""

import time
from collections.abc import Callable
from typing import Any

from engine.runtime.engine import Engine
from engine.runtime.reports import Diverged
from engine.training.display import Display
from engine.training.folder import RunFolder
from engine.training.journal import Journal
from engine.training.metrics import Metrics
from engine.training.planning import Plan
from engine.training.signals import Stopped, StopRequests
from engine.training.steps import Stepper, Validator
from engine.training.task import Task

_SECONDS_BETWEEN_PLOTS = 60


class Loop:
    """Every process runs it, and makes the same calls in the same order."""

    def __init__(self, plan: Plan, task: Task[Any], trainer: Engine, stop: StopRequests, display: Display) -> None:
        self._plan, self._task, self._trainer, self._display = plan, task, trainer, display
        self._config, self._folder = plan.config, RunFolder(plan.config.output)
        self._stepper = Stepper(task, trainer, stop)
        most = plan.config.train.micro_batch_size
        self._validator = Validator(trainer.module, trainer.world, trainer.evaluating, most, stop)
        self._metrics = trainer.world.on_all(self._open_metrics)
        self._journal = Journal(plan.config, trainer.device, display, self._metrics)
        self._saved_step, self._plotted_at = trainer.steps, time.monotonic()

    def run(self) -> None:
        """To the last step, of which there is then a checkpoint."""
        try:
            with self._display.training(self._trainer.steps, self._config.total_steps):
                self._train()
            self._plot()
        except Stopped as stop:
            self._trainer.abandon_step()
            self._save()
            self._plot()
            self._display.say(f"Stopped by {stop}. {self._describe_last_checkpoint()}")
            raise
        except Diverged as error:
            self._journal.catch_up()
            self._plot()
            raise Diverged(f"{error}. {self._describe_last_checkpoint()}") from None
        finally:
            if self._metrics:
                self._metrics.close()

    def _train(self) -> None:
        intervals, journal = self._config.train, self._journal
        if self._owes_validation():
            self._validate()
        with self._stepper.steps() as steps:
            journal.restart_clock()
            for step in steps:
                journal.add(step)
                validates, saves = self._is_due(intervals.valid_every), self._is_due(intervals.checkpoint_every)
                if validates:
                    self._validate()
                if saves:
                    self._save()
                if validates or saves:
                    journal.restart_clock()
        if journal.latest and journal.latest.skipped and journal.is_diverging:
            raise journal.latest.diverged()
        if journal.is_diverging:
            raise Diverged("the last step left a model whose validation loss is not finite. Lower optimizer.lr")

    def _open_metrics(self) -> Metrics | None:
        return Metrics(self._folder, self._trainer.steps) if self._trainer.world.is_main else None

    def _is_due(self, interval: int) -> bool:
        return self._trainer.steps % interval == 0 or self._trainer.steps == self._config.total_steps

    def _owes_validation(self) -> bool:
        """A trained model's before its first step, or the one that a stop broke off."""
        if self._trainer.steps == 0:
            return self._config.model.init_from is not None
        done = self._trainer.world.any(bool(self._metrics and self._metrics.validated))
        return self._is_due(self._config.train.valid_every) and not done

    def _validate(self) -> None:
        self._journal.catch_up()
        step, scores = self._trainer.steps, self._task.validate(self._validator)
        self._display.say_of_step(step, self._task.describe_scores(scores.metrics))
        self._journal.add_validation(step, scores.metrics)

    def _save(self) -> None:
        """Not while the loss is NaN: such checkpoints would push out the good ones."""
        self._journal.catch_up()
        step, world = self._trainer.steps, self._trainer.world
        if step == self._saved_step or self._journal.is_diverging:
            return
        self._with_metrics(Metrics.sync)
        self._trainer.save_checkpoint(self._folder.checkpoint(step), self._plan.notes.as_json())
        self._saved_step = step
        world.on_main(lambda: self._folder.prune(step, self._config.train.keep_checkpoints))
        if world.any(time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS):
            self._plot()

    def _plot(self) -> None:
        self._with_metrics(Metrics.plot)
        self._plotted_at = time.monotonic()

    def _with_metrics(self, action: Callable[[Metrics], None]) -> None:
        """The other processes wait, since torchrun ends them all once one has exited with an error."""
        self._trainer.world.on_all(lambda: action(self._metrics) if self._metrics else None)

    def _describe_last_checkpoint(self) -> str:
        if not self._saved_step:
            return "There is no checkpoint yet"
        return f"The run is saved at step {self._saved_step}, in {self._folder.checkpoint(self._saved_step)}"
