"""What a run shows of its steps."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bert_engine.support.progress import Screen, time_left


class Display(Screen):
    """Prints to the standard output. A quiet display, as all processes but the first have, shows nothing."""

    def __init__(self, quiet: bool = False) -> None:
        super().__init__(None if quiet else sys.stdout)
        self._total = 0

    def say_of_step(self, step: int, text: str) -> None:
        self.say(f"step {step}/{self._total}  {text}")

    @contextmanager
    def training(self, step: int, total: int) -> Iterator[None]:
        self._total = total
        with self.bar(total):
            self.update(step, f"step {step}/{total}", "")
            yield

    def advance(self, step: int, loss: float, speed: float, unit: str, seconds_a_step: float, logged: bool) -> None:
        status = f"loss {loss:.4f}  {speed:,.0f} {unit}/s  {time_left(seconds_a_step * (self._total - step))}"
        self.update(step, f"step {step}/{self._total}", status, or_line=logged)
