"""Seeds torch's generators for the length of one forward pass."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

Position = tuple[int, ...]

_turns = threading.RLock()
_whose_turn: list[object] = []


class Randomness:
    """One Engine's use of the generators, which belong to the whole process."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.insert(0, torch.cuda.default_generators[device.index])
        self._rehearsed: dict[bytes, Position] = {}  # by a digest of each generator's state before it

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps Engines in other threads away from the generators."""
        if _whose_turn[-1:] == [self]:  # Also true on the thread where autograd runs this Engine's backward.
            yield
            return
        with _turns:
            _whose_turn.append(self)
            try:
                yield
            finally:
                _whose_turn.pop()

    @contextmanager
    def seeded(self, position: Position) -> Iterator[None]:
        """Inside, random numbers are a function of `position` alone. The caller's own streams then go on unmoved."""
        seed = int.from_bytes(_digest(repr(position).encode()), "little")
        with self.turn():
            states = [generator.get_state() for generator in self._generators]
            try:
                for generator in self._generators:
                    generator.manual_seed(seed)
                yield
            finally:
                for generator, state in zip(self._generators, states, strict=True):
                    generator.set_state(state)

    def repeated(self, position: Position, rehearsal: bool) -> Position:
        """`position`, or that of the rehearsal before which the caller's generator was as it is again.

        A rehearsal is a forward in training mode without gradients. It and its repeats move the caller's generators on,
        as a module's own dropout would, so that their state tells one rehearsal from the next.
        """
        if not rehearsal and not self._rehearsed:
            return position
        with self.turn():
            states = [_digest(generator.get_state().numpy().tobytes()) for generator in self._generators]
            earlier = next((self._rehearsed[state] for state in states if state in self._rehearsed), None)
            if rehearsal:
                self._rehearsed |= dict.fromkeys(states, earlier or position)
            if rehearsal or earlier:
                for generator in self._generators:
                    torch.rand((), generator=generator, device=generator.device)
        return earlier or position

    def forget_rehearsals(self) -> None:
        self._rehearsed.clear()


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
