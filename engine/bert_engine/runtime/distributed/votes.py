"""Collectives of one number on the host, which cross while a process goes on giving its GPU work."""

import torch
import torch.distributed as dist

from bert_engine.runtime.distributed.world import World


class PendingNumber:
    """Starts the reduction of `number` over the processes, all of which must do the same."""

    def __init__(self, world: World, number: int, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> None:
        self._world, self._number = world, torch.tensor(int(number)) if world.size > 1 else number
        self._transfer = dist.all_reduce(self._number, op, world.group, async_op=True) if world.size > 1 else None

    def result(self) -> int:
        if self._transfer is not None:
            with self._world.waiting():
                self._transfer.wait()
        return int(self._number)


class Vote:
    """Asks the processes one question again and again. All get the same answer at the same call.

    Between GPUs the answer is to the call before, so that nobody waits for the network or for a process that is a
    little behind. A CPU has no work queued meanwhile, and its micro-batch is too long to run one more of.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._pending: PendingNumber | None = None

    def highest(self, number: int) -> int:
        if self._world.size == 1:
            return number
        earlier, self._pending = self._pending, PendingNumber(self._world, number, dist.ReduceOp.MAX)
        answered = earlier if self._world.device.type == "cuda" else self._pending
        return answered.result() if answered else 0
