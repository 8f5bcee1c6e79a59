"""The optimizer's kernels on one process's share of the weights, with the collectives that belong between them."""

from typing import Any

from torch import Tensor

from bert_engine.ops.amp import NO_GRADIENT
from bert_engine.runtime.distributed.sharding import Sharding


class ShardedKernels:
    """Has the calls of the extension's `Optimizer`, so that no rule knows of sharding.

    `update` has the same rows in every process, many of them empty. `rounding` has the whole weights with their copies.
    """

    def __init__(self, update: Any, rounding: Any, sharding: Sharding, gradients: Tensor) -> None:
        self._update, self._rounding, self._sharding, self._gradients = update, rounding, sharding, gradients
        self._sums = update.slot_sums()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._update, name)

    def measure(self) -> None:
        self._update.measure()
        self._sharding.add_up(self._sums)

    def apply_LambMoments(self) -> None:
        """The trust ratio is that of the whole parameter."""
        self._update.apply_LambMoments()
        self._sharding.add_up(self._sums)

    def finish(self) -> None:
        transfers = self._sharding.start_gathering_weights()
        self._gradients.fill_(NO_GRADIENT)  # The rules have cleared only this process's share.
        for transfer in transfers:
            transfer.wait()  # With NCCL it is the stream that waits, not the host.
        self.round_copies()

    def round_copies(self) -> None:
        if self._rounding:
            self._rounding.round_copies()
