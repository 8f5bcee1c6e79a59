"""What a run shows: a progress bar on a terminal, and plain lines elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


class Display:
    """A quiet one, as all processes but the first have, shows nothing."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._console = quiet, Console()
        columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=self._console, refresh_per_second=2)
        self._task = self._bar.add_task("")
        self._has_bar = not quiet and self._console.is_interactive
        self._total = 0

    def say(self, text: str) -> None:
        with suppress(OSError):  # Ctrl-C ends the `tee` that reads this too, and the run has yet to save.
            if self._has_bar:
                self._console.out(text, highlight=False)
            elif not self._quiet:
                print(text, flush=True)

    @contextmanager
    def training(self, step: int, total: int) -> Iterator[None]:
        self._total = total
        self._bar.update(self._task, completed=step, total=total)
        with self._bar if self._has_bar else nullcontext():
            yield

    def advance(self, step: int, loss: float, tokens_per_second: float, seconds_a_step: float, logged: bool) -> None:
        if not (logged or self._has_bar):
            return
        left = timedelta(seconds=round(seconds_a_step * (self._total - step)))
        status = f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s  {left} left"
        if self._has_bar:
            self._bar.update(self._task, completed=step, description=status)
        else:
            self.say_of_step(step, status)

    def say_of_step(self, step: int, text: str) -> None:
        self.say(f"step {step}/{self._total}  {text}")
