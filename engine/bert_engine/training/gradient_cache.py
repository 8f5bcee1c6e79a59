"""Gradient caching (Gao et al., 2021), for any loss over a whole batch that takes several micro-batches or processes.

All outputs are computed first, without gradients. Each micro-batch then runs again, for its part of the backward.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from bert_engine.data.batches import PackedBatch
from bert_engine.data.examples.examples import Examples
from bert_engine.runtime.engine import Engine
from bert_engine.tasks.base import Task


class GradientCache:
    def __init__(self, task: Task[Any], trainer: Engine, width: int, uses_graphs: bool) -> None:
        self._task, self._trainer, self._width, self._uses_graphs = task, trainer, width, uses_graphs
        self.outputs = functools.partial(task.outputs, trainer.module)  # The Engine knows a graph by its function.

    def fill(
        self, examples: Examples, parts: Sequence[range], batches: Sequence[PackedBatch]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Returns the further arguments of `loss` for each of `batches`, which hold those `parts` of `examples`."""
        trainer, sequences = self._trainer, examples["lengths"].offsets
        places = [slice(sequences[part.start], sequences[part.stop]) for part in parts]
        outputs = torch.zeros(sequences[-1], self._width, device=trainer.device)
        for ahead, (batch, place) in enumerate(zip(batches, places, strict=True)):
            # It has the dropout that its second pass will have.
            own = trainer.preview(self.outputs, batch, ahead=ahead, graph=self._uses_graphs and batch.shape)
            outputs[place] = own[: place.stop - place.start]
        if trainer.world.size > 1:
            dist.all_reduce(outputs)  # Each row is zero in all processes but one.
        loss, gradient = self._task.joint_loss(examples, outputs)

        def arguments(batch: PackedBatch, place: slice) -> tuple[Tensor, Tensor]:
            rows = gradient[place] / batch.share  # The Engine multiplies it by the share again.
            return F.pad(rows, (0, 0, 0, batch.shape.sequences - len(rows))), loss

        return map(arguments, batches, places)

    def loss(self, batch: PackedBatch, gradient: Tensor, loss: Tensor) -> Tensor:
        """Has the value of `loss`, and `gradient` for its gradient by the outputs."""
        product = (self.outputs(batch) * gradient).sum()
        return product - product.detach() + loss
