"""Shows how far a job is and how long is left: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from bert_engine.support.errors import printable

_REFRESHES_A_SECOND = 2
_SECONDS_BETWEEN_LINES = 15.0


class Screen:
    """Prints lines on a stream, above a bar if there is one. Without a stream it shows nothing."""

    def __init__(self, stream: IO[str] | None) -> None:
        self._out = cast(IO[str], _TolerantStream(stream)) if stream else None
        self._console = Console(file=self._out) if stream else None
        self._bar: _TerminalBar | _NotebookBar | None = None

    def say(self, text: str) -> None:
        if isinstance(self._bar, _TerminalBar):
            self._bar.live.console.out(printable(text), highlight=False)
        elif self._out:
            print(printable(text), file=self._out, flush=True)

    @contextmanager
    def bar(self, total: int, transient: bool = False) -> Iterator[None]:
        """While this is open, `update` draws a bar where the stream can show one."""
        if self._console and self._console.is_jupyter:
            self._bar = _NotebookBar(total, transient)
        elif self._console and self._console.is_interactive:
            self._bar = _TerminalBar(self._console, total, transient)
        try:
            yield
        finally:
            if isinstance(self._bar, _TerminalBar):
                self._bar.live.stop()
            self._bar = None

    def update(self, done: int, label: str, status: str, or_line: bool = False) -> None:
        """Moves the bar. Where there is none, `or_line` prints the same words as a line."""
        if self._bar:
            self._bar.update(done, printable(label), printable(status))
        elif or_line:
            self.say(f"{label}  {status}")


@contextmanager
def progress(
    label: str, total: int, show: bool = True, unit: str = "bytes", screen: Screen | None = None
) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each amount done. Pass a `screen` to print lines through it meanwhile."""
    shown = screen or Screen(sys.stderr if show else None)
    whole = f"{total / 1e6:,.0f} MB" if unit == "bytes" else f"{total:,} {unit}"
    done, started = 0, time.monotonic()
    last_line = started

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done, now = min(done + amount, total), time.monotonic()
        if is_due := now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = now
        left = f", {time_left((now - started) * (total - done) / done)}" if done else ""
        shown.update(done, f"{label}:", f"{done / max(total, 1):.0%} of {whole}{left}", or_line=is_due)

    with shown.bar(total, transient=True):
        shown.update(0, f"{label}:", "")
        yield advance


def time_left(seconds: float) -> str:
    return f"{timedelta(seconds=round(seconds))} left"


class _TolerantStream:
    """A stream whose reader may go: a terminal that closes, or the `tee` that Ctrl-C ends while a run has to save."""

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
    def __init__(self, console: Console, total: int, transient: bool) -> None:
        label, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
        self.live = Progress(
            *(label, BarColumn(), status),
            console=console,
            refresh_per_second=_REFRESHES_A_SECOND,
            transient=transient,
            redirect_stdout=not transient,  # Results may be going to a pipe while the bar is on stderr.
        )
        self._task = self.live.add_task("", total=total, status="")
        self.live.start()

    def update(self, done: int, label: str, status: str) -> None:
        self.live.update(self._task, completed=done, description=label, status=status)


class _NotebookBar:
    """One output that is replaced in place, which needs no widget extension."""

    def __init__(self, total: int, transient: bool) -> None:
        from IPython.display import DisplayHandle

        self._total, self._output, self._shown = total, DisplayHandle(), False
        self._updated = time.monotonic() if transient else 0.0  # A short job leaves no bar behind.

    def update(self, done: int, label: str, status: str) -> None:
        if (self._shown and done == self._total) or time.monotonic() - self._updated > 1 / _REFRESHES_A_SECOND:
            text, show = f"{label}  {status}", self._output.update if self._shown else self._output.display
            page = f'<progress value="{done}" max="{self._total}"></progress> {html.escape(text)}'
            show({"text/plain": text, "text/html": page}, raw=True)
            self._shown, self._updated = True, time.monotonic()
