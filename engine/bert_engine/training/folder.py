"""A run's output folder: its checkpoints, and who may write there."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bert_engine.runtime.checkpoint import remove_checkpoint
from bert_engine.support.atomic import flush, remove_abandoned_drafts, writing
from bert_engine.support.disk import is_taken, sync
from bert_engine.support.errors import UserError
from bert_engine.support.locks import LockBusy, try_lock
from bert_engine.support.run_layout import RunLayout


class RunFolder(RunLayout):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._open_mark: int | None = None

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def kept_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in ascending order."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def prune(self, latest: int, keep: int, spared: int | None = None) -> None:
        """Removes all but the last `keep` checkpoints, and the last one up to step `spared`.

        Checkpoints after `latest` are damaged ones that the run went back from. They count for nothing.
        """
        steps = [step for step in self.kept_steps() if step <= latest]
        with writing(self.checkpoints):
            for step in set(steps[:-keep]) - set([step for step in steps if step <= (spared or 0)][-1:]):
                remove_checkpoint(self.checkpoint(step))
            for left_by_a_kill in self.checkpoints.glob(".step-*.partial"):
                shutil.rmtree(left_by_a_kill)

    def remove_checkpoints_after(self, last: int) -> None:
        with writing(self.checkpoints):
            for step in self.kept_steps():
                if step > last:
                    remove_checkpoint(self.checkpoint(step))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder this process's alone. The kernel frees the lock when the process ends, however it does."""
        with writing(self.path):
            existed = self.path.exists()
            if existed and not self.path.is_dir():
                raise UserError(f"output must be a folder; {self.path} is a file")
            self._refuse_other_files()
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = try_lock(self.lock)
            except LockBusy:
                raise UserError(f"another run is using {self.path}; stop it, or choose another output") from None
        with lock:
            try:
                with writing(self.path):
                    remove_abandoned_drafts(self.path)
                    self._open_mark = os.open(self.mark, os.O_WRONLY | os.O_CREAT, 0o666)
                yield
            finally:
                self._release(existed)

    def _release(self, existed: bool) -> None:
        """A start that was refused leaves nothing behind."""
        if self._open_mark is not None:
            os.close(self._open_mark)
        self._open_mark = None
        with suppress(OSError):
            if not self._is_adopted():
                self.mark.unlink(missing_ok=True)
            self.lock.unlink()
            if not existed:
                self.path.rmdir()

    def follow(self, report: Callable[[str], None]) -> None:
        """Finds a claimed folder again after someone has moved it."""
        if self._open_mark is None or self._holds_mark(self.path):
            return
        moved = Path(f"/proc/self/fd/{self._open_mark}").resolve().parent
        if not self._holds_mark(moved):
            raise UserError(
                f"{self.path} was deleted, or moved to another disk, during the run. "
                "With output set to where it is, the same command goes on from the last checkpoint"
            )
        report(f"{self.path} was moved to {moved}; the run goes on there")
        RunLayout.__init__(self, moved)

    def _holds_mark(self, folder: Path) -> bool:
        with suppress(OSError):
            mark = folder / self.mark.name
            return self._open_mark is not None and os.path.samestat(os.fstat(self._open_mark), mark.stat())
        return False

    @contextmanager
    def new_template(self) -> Iterator[Path]:
        """Yields the emptied folder of the template. A start that is refused never gets this far."""
        self._adopt()
        shutil.rmtree(self.template, ignore_errors=True)  # of a start that never reached a checkpoint
        with writing(self.template):
            self.template.mkdir()
            yield self.template
            for path in files_under(self.template):
                flush(path)

    def _adopt(self) -> None:
        """Marks the folder, so that from here on the files under the run's names count as its own."""
        if not self._is_adopted():
            with writing(self.path), self.mark.open("a") as mark:
                mark.write("bert-engine writes in this folder.\n")
                sync(mark)

    def _is_adopted(self) -> bool:
        return self.mark.is_file() and self.mark.stat().st_size > 0

    def refuse_as_input(self, key: str, entries: object) -> None:
        """Refuses what a new run would read and then overwrite, by whatever link it is reached."""
        for entry in entries if isinstance(entries, tuple) else [entries]:
            place = Path(os.path.realpath(os.path.expanduser(entry))) if isinstance(entry, str) else None
            if place and any(place.is_relative_to(os.path.realpath(own)) for own in self.always_written()):
                raise UserError(f"{key} ({entry}) would be overwritten by a run in {self.path}; choose another output")

    def _refuse_other_files(self) -> None:
        taken = [path.name for path in self.always_written() if is_taken(path)]
        if taken and not self._is_adopted():
            raise UserError(
                f"the run would overwrite {', '.join(taken)} in {self.path}, which it did not write; "
                "choose another output"
            )


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
