"""Shows how far tokenizing is: a bar on a terminal, and elsewhere a plain line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

_SECONDS_BETWEEN_LINES = 15.0


@contextmanager
def byte_progress(label: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each count of bytes done."""
    console = Console(stderr=True, quiet=not show)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not (show and console.is_terminal))
    task = bar.add_task(label, total=total)
    last_line = time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_line
        bar.advance(task, count)
        if bar.disable and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            console.out(f"{label}: {bar.tasks[0].percentage:.0f}% of {total / 1e6:,.0f} MB", highlight=False)
            last_line = time.monotonic()

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
