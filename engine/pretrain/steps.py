"""One training step and one validation, each cut into this process's micro-batches."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.data.batch import Batch
from engine.data.batches import Batches
from engine.data.prefetch import prefetch
from engine.layer.packing import trust
from engine.models.bert import BertOutput
from engine.pretrain.clock import Leash, Moment
from engine.pretrain.config import RunConfig
from engine.pretrain.signals import StopRequests
from engine.runtime.engine import Engine
from engine.runtime.reports import PendingReport


class QueuedStep(NamedTuple):
    report: PendingReport
    tokens: int  # real ones, over all processes
    end: Moment


def micro_batches(rows: int, most: int, rank: int, size: int) -> list[range]:
    """One process's rows, in parts of nearly equal size.

    Every process gets as many parts, so that all can vote before each. Any empty ones come first.
    """
    own = range(rows * rank // size, rows * (rank + 1) // size)
    parts = -(-rows // (size * most))
    cuts = [len(own) * part // parts for part in range(parts + 1)]
    return sorted((own[start:stop] for start, stop in itertools.pairwise(cuts)), key=bool)


def run_model(model: torch.nn.Module, batch: Batch) -> BertOutput:
    return model(
        batch.input_ids,
        batch.masked_positions,
        batch.labels,
        position_ids=batch.position_ids,
        token_type_ids=batch.token_type_ids,
        cu_seqlens=trust(batch.cu_seqlens),
        max_seqlen=batch.max_seqlen,
        piece_starts=batch.piece_starts,
        next_sentence_labels=batch.next_sentence_labels,
    )


class Stepper:
    """Nothing in a step waits for what it has given the GPU. A request to stop raises `Stopped` out of it."""

    def __init__(self, config: RunConfig, trainer: Engine, stop: StopRequests) -> None:
        self._config, self._trainer, self._stop = config, trainer, stop
        self._world, self._on_gpu = trainer.world, trainer.device.type == "cuda"
        self._leash = Leash(trainer.device)

    @contextmanager
    def steps(self, batches: Batches) -> Iterator[Iterator[QueuedStep]]:
        """Taking an item takes a step, from the Engine's next to the run's last."""
        parts, steps = self._parts(batches), range(self._trainer.steps, self._config.total_steps)
        requests = ((step, rows) for step in steps for rows in parts if rows)
        with prefetch(batches, requests, pin=self._on_gpu) as ready:
            # Two means cannot share one weight, so with next-sentence prediction a step must know its counts before
            # it starts. A whole step's batches are then kept ahead, each replaced as it is taken.
            ahead: deque[Batch] = deque()
            for rows in parts if self._config.model.next_sentence else ():
                self._stop.check()
                ahead.extend(itertools.islice(ready, 1 if rows else 0))
            yield (self._step(parts, ready, ahead) for _ in steps)

    def validate(self, batches: Batches) -> dict[str, float]:
        """`valid_loss` is the masked-LM loss alone."""
        parts, sums = self._parts(batches), torch.zeros(2, 3, dtype=torch.float64, device=self._trainer.device)
        requests = ((0, rows) for rows in parts if rows)
        with prefetch(batches, requests, pin=self._on_gpu) as ready, self._trainer.evaluating():
            for rows in parts:
                self._stop.check()
                if not rows:
                    continue
                with self._stop.interruptible():
                    output = run_model(self._trainer.module, next(ready).to(self._trainer.device))
                for head, score in enumerate(filter(None, (output.masked_lm, output.next_sentence))):
                    sums[head] += torch.stack([score.loss * score.labelled, score.correct, score.labelled])
        total = torch.tensor(self._world.gather(sums.tolist()), dtype=torch.float64).sum(0)
        words, pairs = (total[:, :2] / total[:, 2:].clamp(min=1)).tolist()
        results = {"valid_loss": words[0], "valid_accuracy": words[1]}
        if self._config.model.next_sentence:
            results |= {"valid_next_sentence_loss": pairs[0], "valid_next_sentence_accuracy": pairs[1]}
        return results

    def _parts(self, batches: Batches) -> list[range]:
        world = self._world
        return micro_batches(batches.batch_size, self._config.train.micro_batch_size, world.rank, world.size)

    def _step(self, parts: list[range], ready: Iterator[Batch], ahead: deque[Batch]) -> QueuedStep:
        totals = self._count_labels(ahead) if self._config.model.next_sentence else None
        tokens = 0
        for index, rows in enumerate(parts):
            self._stop.check()
            if not rows:
                continue
            ahead.extend(itertools.islice(ready, 1))
            batch = ahead.popleft()
            with self._stop.interruptible():
                self._accumulate(batch, len(rows), totals, last=index == len(parts) - 1)
            self._leash.after_micro_batch()
            tokens += batch.real_tokens
        report = self._trainer.update()
        return QueuedStep(report, sum(self._world.gather(tokens)), Moment(self._trainer.device))

    def _count_labels(self, batches: Iterable[Batch]) -> list[int]:
        """The masked tokens and the pairs of all processes."""
        own = [(batch.masked_tokens, batch.pairs) for batch in batches]
        return [sum(counts) for counts in zip(*itertools.chain(*self._world.gather(own)), strict=True)]

    def _accumulate(self, batch: Batch, rows: int, totals: list[int] | None, last: bool) -> None:
        config, device = self._config, self._trainer.device
        options: dict[str, Any] = {"last": last, "graph": (rows, batch.max_seqlen) if config.train.cuda_graph else None}
        if totals is None:
            expected = config.train.batch_size * config.data.seq_length * config.data.mask_ratio
            self._trainer.accumulate(self._loss, batch.to(device), share=batch.masked_tokens / expected, **options)
            return
        share, counts = rows / config.train.batch_size, (batch.masked_tokens, batch.pairs)
        factors = [count / max(total, 1) / share for count, total in zip(counts, totals, strict=True)]
        on_device = torch.tensor(factors, pin_memory=self._on_gpu).to(device, non_blocking=True)
        self._trainer.accumulate(self._loss, batch.to(device), on_device, share=share, **options)

    def _loss(self, batch: Batch, factors: Tensor | None = None) -> Tensor:
        output = run_model(self._trainer.module, batch)
        if factors is None or output.next_sentence is None:
            return output.loss
        return output.masked_lm.loss * factors[0] + output.next_sentence.loss * factors[1]
