"""What a run shows: a progress bar on a terminal or in a notebook, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from bert_engine.support.errors import printable

_REFRESHES_A_SECOND = 2


class _Forgiving:
    """A stream whose reader may go: a terminal that closes, or the `tee` that Ctrl-C ends while the run has to save."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _TerminalBar:
    def __init__(self, console: Console, total: int) -> None:
        columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
        self.shown = Progress(*columns, console=console, refresh_per_second=_REFRESHES_A_SECOND)
        self._task = self.shown.add_task("", total=total)

    def update(self, step: int, status: str) -> None:
        self.shown.update(self._task, completed=step, description=status)


class _NotebookBar:
    """One output that is replaced in place, which needs no widget extension."""

    def __init__(self, total: int) -> None:
        from IPython.display import display

        self.shown, self._total, self._updated = nullcontext(), total, 0.0
        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def update(self, step: int, status: str) -> None:
        if step == self._total or time.monotonic() - self._updated > 1 / _REFRESHES_A_SECOND:
            self._updated, text = time.monotonic(), f"step {step}/{self._total}  {status}"
            html = f'<progress value="{step}" max="{self._total}"></progress> {text}'
            self._output.update({"text/plain": text, "text/html": html}, raw=True)


class Display:
    """A quiet one, as all processes but the first have, shows nothing."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._total = quiet or sys.stdout is None, 0
        self._out = _Forgiving(sys.stdout)
        self._console = Console(file=cast(IO[str], self._out))
        self._bar: _TerminalBar | _NotebookBar | None = None

    def say(self, text: str) -> None:
        if isinstance(self._bar, _TerminalBar):
            self._console.out(printable(text), highlight=False)
        elif not self._quiet:
            print(printable(text), file=self._out, flush=True)

    def say_of_step(self, step: int, text: str) -> None:
        self.say(f"step {step}/{self._total}  {text}")

    @contextmanager
    def training(self, step: int, total: int) -> Iterator[None]:
        self._total = total
        if not self._quiet and self._console.is_jupyter:
            self._bar = _NotebookBar(total)
        elif not self._quiet and self._console.is_interactive:
            self._bar = _TerminalBar(self._console, total)
        if self._bar:
            self._bar.update(step, "")
        try:
            with self._bar.shown if self._bar else nullcontext():
                yield
        finally:
            self._bar = None

    def advance(self, step: int, loss: float, speed: float, unit: str, seconds_a_step: float, logged: bool) -> None:
        if not (logged or self._bar):
            return
        left = timedelta(seconds=round(seconds_a_step * (self._total - step)))
        status = f"loss {loss:.4f}  {speed:,.0f} {unit}/s  {left} left"
        if self._bar:
            self._bar.update(step, status)
        else:
            self.say_of_step(step, status)
