"""Runs a model without training it: packed, in large batches, with nothing kept for backward."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from bert_engine.data.batches import PackedBatch
from bert_engine.data.batches.feeding import made_ahead, micro_batches
from bert_engine.data.examples.examples import Examples
from bert_engine.metrics import Scores
from bert_engine.runtime.distributed.world import World
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answers
from bert_engine.tasks.base import Row, Task

# A GPU needs so many to hide the host's time. On the CPU, more would only leave the cache.
BATCH_TOKENS = {"cuda": 32768, "cpu": 2048}
_MOST_ROWS = 16384  # Some attention kernels take at most 65,535 sequences.


class Stoppable(Protocol):
    def check(self) -> None: ...
    def interruptible(self) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Predictor:
    """All processes of `world` make the same calls. They share the rows out, and each gets the whole result."""

    task: Task[Any]
    model: Any
    world: World
    evaluating: Callable[[], AbstractContextManager[Any]]  # in which the model runs, in its precision
    batch_rows: int | None = None  # in a run, whose memory is not ours to fill; else a batch is measured in tokens
    stop: Stoppable | None = None
    batch_tokens: int | None = None
    vocab_size: int | None = None  # the model's, where its tokenizer has more tokens

    def outputs(self, data: Any) -> Tensor:
        """Returns the task's outputs for what it has read or prepared, on the device."""
        parts, device, stop, own = self._parts(data.token_offsets), self.world.device, self.stop, []
        if len(parts) == self.world.size == 1 and not stop:  # A thread would take longer than a short text does.
            return self.run([self._pack(data, parts[0])])
        with made_ahead(self._pack, ((data, part) for part in parts if part), device) as ready, self.evaluating():
            for part in parts:
                if stop:
                    stop.check()
                if part:
                    with stop.interruptible() if stop else nullcontext():
                        own.append(self.task.outputs(self.model, next(ready).to(device)))
        if self.world.size == 1:
            return torch.cat(own)
        gathered = self.world.gather([part.cpu().numpy() for part in own])
        return torch.from_numpy(np.concatenate([part for some in gathered for part in some])).to(device)

    def batches(self, data: Any) -> list[PackedBatch]:
        """Returns all that `run` needs for `data`. Any thread may call it."""
        batches, device = [self._pack(data, part) for part in self._parts(data.token_offsets)], self.world.device
        if device.type != "cuda":
            return batches
        with torch.cuda.device(device):  # A new thread's device is the first.
            return [batch.pin_memory() for batch in batches]

    def run(self, batches: Sequence[PackedBatch]) -> Tensor:
        """Returns the outputs on the device, without waiting for it."""
        with self.evaluating():
            outputs = [self.task.outputs(self.model, batch.to(self.world.device)) for batch in batches]
        return torch.cat(outputs) if outputs[1:] else outputs[0]

    def score(self, data: Any) -> Scores:
        return self.task.evaluate(data, self.outputs)

    def answers(self, rows: Sequence[Row], examples: Examples) -> Answers:
        return self.task.answers(rows, examples, self.outputs(examples).cpu())

    def _pack(self, data: Any, rows: range) -> PackedBatch:
        batch = self.task.pack(data, rows)
        if self.vocab_size and (token := int(batch["input_ids"].max())) >= self.vocab_size:
            word = next(word for word, number in self.task.tokenizer.get_vocab().items() if number == token)
            raise UserError(f"a text has the token {word!r:.60}, for which {self.task.source.name} has no embedding")
        return batch

    def _parts(self, token_offsets: np.ndarray) -> list[range]:
        count, world = len(token_offsets) - 1, self.world
        if self.batch_rows:
            return micro_batches(count, self.batch_rows, world.rank, world.size)
        # At most so many tokens, since a few more would start another wave of tiles in each product.
        most, cuts = self.batch_tokens or BATCH_TOKENS[world.device.type], [0]
        while cuts[-1] < count:
            fitting = int(token_offsets.searchsorted(token_offsets[cuts[-1]] + most, "right")) - 1
            cuts.append(min(max(fitting, cuts[-1] + 1), cuts[-1] + _MOST_ROWS))
        return list(itertools.starmap(range, itertools.pairwise(cuts)))
