"""The order of a run with several data sets, in which each batch is of one set."""

from collections.abc import Sequence

import numpy as np

from bert_engine.data.batches.mixture import deal
from bert_engine.data.examples.examples import runs
from bert_engine.data.examples.sampling import Order
from bert_engine.support.errors import UserError


class MixedOrder:
    """An epoch has as many steps as all sets have batches, and the sets take turns evenly.

    Without weights it has each example once. With them each set gets its share of the steps, and goes through its
    examples at its own pace.
    """

    def __init__(self, sets: np.ndarray, weights: Sequence[float] | None, batch_size: int, seed: int) -> None:
        """`sets` has the number of each example's."""
        self._rows = [np.flatnonzero(sets == number) for number in range(len(weights or ()) or sets.max() + 1)]
        self._orders = [Order(len(rows), batch_size, seed) for rows in self._rows]
        batches = np.array([order.steps_per_epoch for order in self._orders])
        self._weights = weights and (np.array(weights) * (batches > 0)).tolist()
        if self._weights and not any(self._weights):
            raise UserError("data.weights gives no weight to any data set with examples to train on; raise one")
        batches *= np.array(self._weights or [1] * len(batches)) > 0
        self.steps_per_epoch = int(batches.sum())
        owners, numbers = np.repeat(np.arange(len(batches)), batches), runs(0, batches)
        turns = np.argsort((numbers + 0.5) / batches[owners], kind="stable")
        self._turns = list(zip(owners[turns].tolist(), numbers[turns].tolist(), strict=True))

    def rows(self, step: int) -> np.ndarray:
        number, own_step = self._turn(step)
        return self._rows[number][self._orders[number].rows(own_step)]

    def size(self, step: int) -> int:
        number, own_step = self._turn(step)
        return self._orders[number].size(own_step)

    def _turn(self, step: int) -> tuple[int, int]:
        """Returns the step's set, and how many steps that set has had before."""
        if self._weights:
            number, _, before = next(deal(np.array([step]), self._weights))
            return number, int(before[0])
        epoch, place = divmod(step, self.steps_per_epoch)
        number, batch = self._turns[place]
        return number, epoch * self._orders[number].steps_per_epoch + batch
