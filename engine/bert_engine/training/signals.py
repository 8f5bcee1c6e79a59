"""Turns SIGTERM, SIGHUP and Ctrl-C into a request to stop, which the loop answers at a point where it can save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from bert_engine.runtime.distributed.votes import Vote
from bert_engine.runtime.distributed.world import World


class Stopped(BaseException):
    """Every process raises it at the same point of the run. Like KeyboardInterrupt, it is no error to handle."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number, self.exit_code = number, 128 + number


class StopRequests:
    def __init__(self, world: World) -> None:
        self._world, self._vote = world, Vote(world)
        self._received = 0
        self._at_once = False
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        # A handler that C code has set reads as None, and could not be put back.
        previous = {n: signal.signal(n, self._receive) for n in numbers if signal.getsignal(n) is not None}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def check(self) -> None:
        """Every process calls it. Raises in all of them if any has had a signal."""
        if self._torchrun not in (None, os.getppid()):
            self._received = signal.SIGHUP  # torchrun was killed. Its orphans would hold the GPUs and the folder.
        if number := self._vote.highest(self._received):
            raise Stopped(number)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Lets a signal break off work at once. On a CPU one micro-batch may outlast the time between TERM and KILL.

        A GPU's is short and may be in capture, and one among several processes must not leave the others waiting.
        """
        try:
            self._at_once = self._world.size == 1 and self._world.device.type == "cpu"
            yield
        finally:
            self._at_once = False

    def _receive(self, number: int, _: object) -> None:
        self._received = number
        if self._at_once:
            self._at_once = False
            raise Stopped(number)
