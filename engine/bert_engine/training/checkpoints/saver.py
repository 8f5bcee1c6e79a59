"""Saves a run's checkpoints: training pauses for a copy to the host, and a thread writes that beside the next steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
from torch import Tensor

from bert_engine.runtime.checkpoint import Contents, write_checkpoint
from bert_engine.runtime.engine import Engine
from bert_engine.runtime.host_memory import HostMemory, copy_to_host
from bert_engine.support.errors import Report, UserError
from bert_engine.training.checkpoints.notes import Notes
from bert_engine.training.folder import RunFolder

Action = Callable[[], None]


class Saver:
    """Every process makes the same calls, and the first one writes, one checkpoint at a time."""

    def __init__(self, trainer: Engine, folder: RunFolder, report: Report, saves_between_steps: bool) -> None:
        self._trainer, self._folder, self._report = trainer, folder, report
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None  # in the first process
        self._memory: HostMemory | None = None
        if trainer.world.is_main and trainer.device.type == "cuda":
            self._memory = HostMemory(trainer.checkpoint_sizes(frozen=False))
            if saves_between_steps:
                self._memory.pin(trainer.device)
        self.last_step = trainer.steps  # of the checkpoint that was begun last, which `wait` makes sure of

    def save(self, notes: Notes, before: Action, after: Action, goes_on: bool) -> None:
        """`before` and `after` run in the writing thread, and `after` only once the checkpoint is whole.

        Unless training `goes_on`, nothing may change the weights until `wait`.
        """
        self.wait()
        has_room = True
        if goes_on and self._trainer.device.type == "cpu":  # A copy would add to what the next steps need.
            has_room = psutil.virtual_memory().available > 4 * sum(self._trainer.checkpoint_sizes(frozen=False))
            has_room = self._trainer.world.gather(has_room)[0]
        copy = copy_to_host if goes_on and has_room else Tensor.cpu
        if self._memory:
            self._memory.reset()
            copy = self._memory.copy
        contents = self._trainer.checkpoint_contents(notes.as_json(), frozen=False, copy=copy)
        if self._trainer.world.is_main:
            self._writing = self._thread.submit(self._write, contents, before, after)
        self.last_step = contents.step
        if not has_room:
            self.wait()

    def has_failed(self) -> bool:
        """Never waits, and is true in the first process alone."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        """Waits for the checkpoint that is being written, and raises its error in every process."""
        writing, self._writing = self._writing, None
        self._trainer.world.on_all(writing.result if writing else lambda: None)

    def close(self) -> None:
        """Lets a write finish while the run still holds its folder. It needs no other process."""
        self._thread.shutdown()
        self._memory = None

    def _write(self, contents: Contents, before: Action, after: Action) -> None:
        self._wherever_the_folder_is(before)
        self._wherever_the_folder_is(lambda: write_checkpoint(self._folder.checkpoint(contents.step), contents))
        self._wherever_the_folder_is(after)

    def _wherever_the_folder_is(self, action: Action) -> None:
        """Runs `action` once more if the folder was moved meanwhile."""
        self._folder.follow(self._report)
        place = self._folder.path
        try:
            action()
        except UserError:
            self._folder.follow(self._report)
            if self._folder.path == place:
                raise
            self._wherever_the_folder_is(action)
