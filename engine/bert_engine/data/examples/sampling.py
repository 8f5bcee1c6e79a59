"""Which examples make up each step, as a function of the seed."""

import functools

import numpy as np

from bert_engine.data.batches.randomness import draw, permute, seed_key


def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return permute(np.arange(count), count, np.repeat(draw(seed_key(seed), epoch), count))


class Order:
    """Each epoch has every example once, in an order of its own. Its last batch may be short."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self._count, self._batch_size = count, batch_size
        # Batches are made ahead of their step, and so may be in the next epoch.
        self._of_epoch = functools.lru_cache(maxsize=2)(functools.partial(shuffled, count, seed))
        self.steps_per_epoch = -(-count // batch_size)

    def rows(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step, self.steps_per_epoch)
        return self._of_epoch(epoch)[batch * self._batch_size :][: self._batch_size]

    def size(self, step: int) -> int:
        return min(self._batch_size, self._count - step % self.steps_per_epoch * self._batch_size)
