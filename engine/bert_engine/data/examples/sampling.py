"""Which examples are held out, and which make up each step. Both are functions of the seed."""

import functools

import numpy as np

from bert_engine.data.batches.randomness import draw, permute, seed_key
from bert_engine.data.examples.examples import Ragged

_HELD_SHARE, _MOST_HELD = 0.05, 5000
_FEWEST_HELD, _LARGEST_SHARE = 50, 0.2  # A small file gives a larger share, so that its score says something.
_HOLD_OUT_SEED = 0  # not the run's, so that runs with different seeds are scored on the same sample


@functools.lru_cache(maxsize=2)  # Batches are made ahead of their step, and so may be in the next epoch.
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return permute(np.arange(count), count, np.repeat(draw(seed_key(seed), epoch), count))


class Order:
    """Each epoch has every example once, in an order of its own. Its last batch may be short."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self._count, self._batch_size, self._seed = count, batch_size, seed
        self.steps_per_epoch = -(-count // batch_size)

    def rows(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step, self.steps_per_epoch)
        return shuffled(self._count, self._seed, epoch)[batch * self._batch_size :][: self._batch_size]

    def size(self, step: int) -> int:
        return min(self._batch_size, self._count - step % self.steps_per_epoch * self._batch_size)


def hold_out(classes: Ragged) -> np.ndarray:
    """Whether each example is held out, given the distinct classes of each.

    Each class gives its share, and at least one example, but keeps one to train on. Rare classes choose first.
    """
    count = len(classes)
    share = float(np.clip(_HELD_SHARE * count, min(_FEWEST_HELD, _LARGEST_SHARE * count), _MOST_HELD)) / count
    without = np.flatnonzero(classes.lengths == 0)  # These form a class of their own.
    members = np.concatenate([classes.owners, without])
    of_member = np.concatenate([classes.values, np.full(len(without), classes.values.max(initial=0) + 1)])
    sizes = np.bincount(of_member)
    by_class = Ragged.cut(members[np.lexsort((shuffled(count, _HOLD_OUT_SEED, 0)[members], of_member))], sizes)
    held, left = np.zeros(count, bool), sizes.copy()
    for one in np.argsort(sizes, kind="stable"):
        keeps = max(1, sizes[one] - max(1, round(share * sizes[one])))
        for row in by_class[one]:
            if left[one] <= keeps:
                break
            own = classes[row] if len(classes[row]) else [one]
            if not held[row] and (left[own] > 1).all():
                held[row] = True
                left[own] -= 1
    return held
