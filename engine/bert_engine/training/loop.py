"""The training loop: steps, with validation and checkpoints at their intervals."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

from torch import Tensor

from bert_engine.runtime.distributed.votes import Vote
from bert_engine.runtime.engine import Engine
from bert_engine.runtime.reports import Diverged
from bert_engine.training.checkpoints.notes import Progress
from bert_engine.training.checkpoints.resume import decay_start
from bert_engine.training.checkpoints.saver import Saver
from bert_engine.training.datasets.base import TrainingData
from bert_engine.training.folder import RunFolder
from bert_engine.training.health import Health
from bert_engine.training.logging.display import Display
from bert_engine.training.logging.journal import Journal
from bert_engine.training.logging.logs import Logs
from bert_engine.training.planning import RunPlan
from bert_engine.training.signals import Stopped, StopRequests
from bert_engine.training.steps import Stepper
from bert_engine.training.validation import Callback, Validation

_SECONDS_BETWEEN_PLOTS = 60


class Loop:
    """Every process runs it, and makes the same calls in the same order."""

    def __init__(
        self,
        plan: RunPlan,
        data: TrainingData,
        trainer: Engine,
        folder: RunFolder,
        stop: StopRequests,
        display: Display,
        callback: Callback | None = None,
    ) -> None:
        self._plan, self._data, self._trainer, self._folder, self._display = plan, data, trainer, folder, display
        config, progress, world = plan.config, plan.notes.progress, trainer.world
        self._config, self._world = config, world
        self._stepper = Stepper(data, trainer, stop)
        self.validation = Validation(data, trainer, folder, stop, progress)
        self._valid_every, self._save_every = map(
            self._in_steps, (config.train.valid_every, config.train.checkpoint_every)
        )
        self._decay_start = decay_start(config.engine, config.total_steps)
        chance_loss = data.task.chance_loss
        self._health = Health(config.total_steps, config.engine.optimizer.lr, chance_loss, progress.first_loss)
        self._logs = Logs(config, folder, trainer.steps, display.say) if world.is_main else None
        self._journal = Journal(data, trainer.device, display, self._logs, self._health, progress.seconds)
        saves_between_steps = min(self._save_every, self._decay_start or config.total_steps) < config.total_steps
        self._saver = Saver(trainer, folder, display.say, saves_between_steps)
        self._plotted_at = time.monotonic()
        self._callback, self._ended_early = callback, progress.ended_early

    def run(self, finish: Callable[[dict[str, Tensor]], None]) -> None:
        """Trains to the last step and saves it. The first process then calls `finish` with the weights to keep."""
        outcome = "FAILED"
        try:
            with self._display.training(self._trainer.steps, self._config.total_steps):
                self._train()
            weights = self.validation.kept_weights()
            self._on_folder(self._report_and_plot)
            self._saver.wait()
            self._on_folder(lambda: finish(weights))
            outcome = "FINISHED"
        except Stopped as stop:
            self._trainer.abandon_step()
            self._save(stopping=True)
            self._plot_and_wait()
            self._display.say(f"Stopped by {stop}. {self._describe_last_checkpoint()}")
            outcome = "KILLED"
            raise
        except Diverged as error:
            self._journal.catch_up()
            self._plot_and_wait()
            raise Diverged(f"{error}. {self._describe_last_checkpoint()}") from None
        finally:
            self._saver.close()
            if self._logs:
                self._logs.close(outcome)

    def _train(self) -> None:
        journal, health, has_failed = self._journal, self._health, Vote(self._world)
        self._make_up_for_validation()
        if self._ended_early:
            return
        with self._stepper.steps() as steps:
            journal.restart_clock()
            for step in steps:
                journal.add(step)
                # A vote, since each process reads its reports when its own device is done with them, and one writes.
                if has_failed.highest(health.failure is not None or self._saver.has_failed()):
                    self._saver.wait()
                    journal.catch_up()
                    raise health.failure or Diverged("the loss has diverged")
                validates = self._is_due(self._valid_every)
                saves = self._is_due(self._save_every) or self._trainer.steps == self._decay_start
                if validates:
                    self._validate()
                if saves or self._ended_early:
                    self._save()
                if self._ended_early:
                    break
                if validates or saves:
                    journal.restart_clock()
        health.check_end()

    def _in_steps(self, interval: int | Literal["epoch"]) -> int:
        return self._data.steps_for(1) if interval == "epoch" else interval

    def _is_due(self, interval: int) -> bool:
        return self._trainer.steps % interval == 0 or self._trainer.steps == self._config.total_steps

    def _make_up_for_validation(self) -> None:
        """Validates a trained model before its first step, or where a stop broke a validation off."""
        step = self._trainer.steps
        if not (self._is_due(self._valid_every) if step else self._config.model.init_from):
            return
        logged = self._world.any(bool(self._logs and self._logs.validated))
        if not logged or (self.validation.best and self.validation.last_step != step):
            self._validate(logs=not logged)

    def _validate(self, logs: bool = True) -> None:
        if self.validation.best:
            self._saver.wait()  # It may be writing the best model, which this validation may replace.
        self.validation.run(self._journal, self._health, logs)
        reason = self.validation.reason_to_end(self._valid_every, self._callback)
        if reason and self._trainer.steps < self._config.total_steps:
            self._display.say(f"Ending early, at step {self._trainer.steps}: {reason}")
            self._ended_early = True

    def _save(self, stopping: bool = False) -> None:
        """Saves nothing while the loss is out of bounds, since such checkpoints would push out the good ones."""
        self._journal.catch_up()
        step, health, best = self._trainer.steps, self._health, self.validation.best
        if step == self._saver.last_step or health.is_nonfinite or (health.is_spiking and not stopping):
            return
        if self._logs:
            self._logs.sync()
        goes_on, prunes = not (stopping or self._ended_early) and step < self._config.total_steps, not health.is_spiking

        def save_best() -> None:
            if best:
                best.save(step)

        def tidy_up() -> None:
            if prunes:
                self._folder.prune(step, self._config.train.keep_checkpoints, self._decay_start)
            if prunes and best:
                best.prune()
            if self._logs and goes_on and time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS:
                self._logs.plot()
                self._plotted_at = time.monotonic()

        found, validation = best.found if best else None, self.validation
        progress = Progress(
            self._journal.seconds, health.first_loss, validation.last_step, found, validation.tuned, self._ended_early
        )
        self._saver.save(replace(self._plan.notes, progress=progress), save_best, tidy_up, goes_on)

    def _plot_and_wait(self) -> None:
        """Plots beside the write of a checkpoint, which is whole once this returns."""
        self._on_folder(self._logs.plot if self._logs else lambda: None)
        self._saver.wait()

    def _report_and_plot(self) -> None:
        """In two threads, since a file's flush waits for the last checkpoint, which is being written."""
        with ThreadPoolExecutor(1) as pool:
            if self._logs:
                pool.submit(self._logs.plot)
            self.validation.write_mistakes()

    def _on_folder(self, action: Callable[[], None]) -> None:
        """Runs `action` in the first process. The others wait, since torchrun ends all once one has failed."""

        def wherever_it_is() -> None:
            self._folder.follow(self._display.say)
            action()

        self._world.on_main(wherever_it_is)

    def _describe_last_checkpoint(self) -> str:
        if not (step := self._saver.last_step):
            return "There is no checkpoint yet"
        return f"The run is saved at step {step}, in {self._folder.checkpoint(step)}"
