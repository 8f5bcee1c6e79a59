"""Seeds torch's generators for the length of one forward pass."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

Position = tuple[int, ...]

_lock = threading.RLock()
_holders: list[object] = []


class Randomness:
    """One Engine's use of the generators, which belong to the whole process."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.insert(0, torch.cuda.default_generators[device.index])
        self._no_grad_forwards: dict[bytes, Position] = {}  # by a digest of each generator's state before it

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps Engines in other threads away from the generators."""
        if _holders[-1:] == [self]:  # Also true on the thread where autograd runs this Engine's backward.
            yield
            return
        with _lock:
            _holders.append(self)
            try:
                yield
            finally:
                _holders.pop()

    @contextmanager
    def seeded(self, position: Position) -> Iterator[None]:
        """Inside, random numbers are a function of `position` alone. The caller's own streams then go on unmoved."""
        seed = int.from_bytes(_digest(repr(position).encode()), "little")
        with self.locked():
            states = [generator.get_state() for generator in self._generators]
            try:
                for generator in self._generators:
                    generator.manual_seed(seed)
                yield
            finally:
                for generator, state in zip(self._generators, states, strict=True):
                    generator.set_state(state)

    def repeated(self, position: Position, no_grad: bool) -> Position:
        """Returns `position`, or that of an earlier `no_grad` forward if the caller has restored its RNG state.

        A `no_grad` forward in training mode and its repeats move the caller's generators on, as a module's own dropout
        would, so that their state tells one such forward from the next.
        """
        if not no_grad and not self._no_grad_forwards:
            return position
        with self.locked():
            states = [_digest(generator.get_state().numpy().tobytes()) for generator in self._generators]
            earlier = next((self._no_grad_forwards[state] for state in states if state in self._no_grad_forwards), None)
            if no_grad:
                self._no_grad_forwards |= dict.fromkeys(states, earlier or position)
            if no_grad or earlier:
                for generator in self._generators:
                    torch.rand((), generator=generator, device=generator.device)
        return earlier or position

    def forget_no_grad_forwards(self) -> None:
        self._no_grad_forwards.clear()


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
