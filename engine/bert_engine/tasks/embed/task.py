"""Embedding as a run's task. Its loss needs the whole batch, so micro-batches and processes share one gradient."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from bert_engine.data.examples.packing import Packed
from bert_engine.tasks.embed.config import Config
from bert_engine.tasks.embed.head import dense_files
from bert_engine.tasks.embed.problem import Embed, on_device
from bert_engine.tasks.embed.recipe import Recipe
from bert_engine.training.datasets.base import WeightFiles
from bert_engine.training.datasets.examples import FineTuning
from bert_engine.training.steps import Step

_HEAD = "sentence."


class EmbedTask(FineTuning[Config]):
    problem_class = Embed
    problem: Embed
    looks_ahead = True
    _embed: Callable[[Packed], Tensor] | None = None  # one object for all steps, by which the Engine knows its graphs

    def train(self, step: Step) -> None:
        """Gradient caching (Gao et al., 2021): all embeddings first, then each micro-batch again for its backward."""
        if step.world.size == 1 and len(step.batches) == 1:
            super().train(step)
            return
        texts = self.data.train["texts"].take(self.order.rows(step.number))
        places = [slice(texts.offsets[part.start], texts.offsets[part.stop]) for part in step.parts]
        embeddings = self._embed_all(step, places, len(texts.values))
        loss, gradient = self.problem.contrastive_loss.with_gradient(embeddings, *on_device(texts, embeddings.device))
        own = iter(places)
        for batch in step:
            rows = gradient[next(own)] / batch.share  # The Engine multiplies it by the share again.
            padded = F.pad(rows, (0, 0, 0, batch.shape.sequences - len(rows)))
            step.learn(self._follow, batch, padded, loss, share=batch.share)

    def _embed_all(self, step: Step, places: list[slice], sequences: int) -> Tensor:
        """Of all processes, each micro-batch with the dropout that its second pass will have."""
        self._embed = self._embed or functools.partial(self.problem.outputs, step.model)
        embeddings = torch.zeros(sequences, self.problem.width, device=step.trainer.device)
        for ahead, (batch, place) in enumerate(zip(step.batches, places, strict=True)):
            graph = batch.shape if self.config.train.cuda_graph else False
            embeddings[place] = step.trainer.preview(self._embed, batch, ahead=ahead, graph=graph)[
                : place.stop - place.start
            ]
        if step.world.size > 1:
            dist.all_reduce(embeddings)  # Each row is zero in all processes but one.
        return embeddings

    def _follow(self, model: nn.Module, batch: Packed, gradient: Tensor, loss: Tensor) -> Tensor:
        """Has the value of `loss`, and `gradient` for its gradient by the embeddings."""
        product = (self.problem.outputs(model, batch) * gradient).sum()
        return product - product.detach() + loss

    @classmethod
    def export(cls, template: Path, state: Mapping[str, Tensor]) -> WeightFiles:
        head = {name.removeprefix(_HEAD): tensor for name, tensor in state.items() if name.startswith(_HEAD)}
        encoder = {name: tensor for name, tensor in state.items() if not name.startswith(_HEAD)}
        return super().export(template, encoder) | dense_files(Recipe.read(template), head)


TASK = EmbedTask
