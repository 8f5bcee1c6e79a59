"""The loss of a batch of embeddings: that of its data set, summed over the Matryoshka sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bert_engine.data.batches import BatchShape, Padded
from bert_engine.data.examples.examples import Ragged
from bert_engine.data.search.rows import Signal
from bert_engine.losses.contrastive import contrastive
from bert_engine.losses.cosent import cosent
from bert_engine.losses.in_batch import in_batch, no_negatives
from bert_engine.losses.kl import kl
from bert_engine.losses.lists import Loss
from bert_engine.losses.margin_mse import margin_mse
from bert_engine.losses.matryoshka import matryoshka
from bert_engine.tasks.search.lists import Tensors, list_tensors, loss_column, of_members, targets_of
from bert_engine.tasks.search.sets import Fitting

FITTING: Fitting = {
    Signal.POSITIVES: ("in_batch", "contrastive", "cosent"),
    Signal.TAUGHT: ("in_batch+kl", "kl", "margin_mse", "in_batch+margin_mse"),
    Signal.MARGINS: ("margin_mse", "kl", "in_batch+kl", "in_batch+margin_mse"),
    Signal.SCORED: ("kl", "margin_mse"),
    Signal.BINARY: ("contrastive", "cosent"),
    Signal.LABELLED: ("cosent",),
}
_OVER_LISTS: Mapping[str, Loss] = {"contrastive": contrastive, "cosent": cosent, "kl": kl, "margin_mse": margin_mse}
_ANCHORS_AT_ONCE = 1024  # In-batch scores take memory for anchors x sequences.


def loss_tensors(examples: Mapping[str, Ragged], shape: BatchShape) -> dict[str, Padded]:
    texts = examples["texts"]
    own = {"anchors": Padded(texts.offsets[:-1], shape.examples), "texts": Padded(texts.values, shape.sequences)}
    return own | (list_tensors(examples, shape, skipped=1) if "labels" in examples else {})


def on_device(examples: Mapping[str, Ragged], device: torch.device) -> dict[str, Tensor]:
    """Returns the tensors of the loss for examples that are in no one batch."""
    shape = BatchShape(len(examples["texts"]), len(examples["texts"].values), 0, 0)
    tensors = loss_tensors(examples, shape)
    return {name: torch.from_numpy(one.values).to(device, non_blocking=True) for name, one in tensors.items()}


@dataclass(frozen=True)
class Objective:
    """A run with several losses computes them all and weighs those of other sets by 0, so one graph serves all."""

    scale: float  # of the cosines, for every loss but the contrastive one
    sizes: Sequence[int] = ()

    def __call__(self, embeddings: Tensor, tensors: Tensors, rows: slice = slice(0, None)) -> Tensor:
        """With `rows`, it returns the in-batch loss of those anchors. The other losses go with the first rows."""
        anchors, in_batch_weight = tensors["anchors"], loss_column("in_batch")
        has_in_batch = "members" not in tensors or in_batch_weight in tensors
        barred = no_negatives(anchors, tensors["texts"], rows) if has_in_batch else None
        others = [name for name in _OVER_LISTS if loss_column(name) in tensors and not rows.start]

        def of_unit_vectors(unit: Tensor) -> Tensor:
            terms = []
            if barred is not None:
                loss = in_batch(unit, anchors, barred, self.scale, rows)
                terms.append(loss * tensors[in_batch_weight][0] if in_batch_weight in tensors else loss)
            if others:
                cosines = (of_members(unit, anchors[:, None]) * of_members(unit, tensors["members"])).sum(2)
                for name in others:
                    scores = cosines if name == "contrastive" else self.scale * cosines
                    terms.append(_OVER_LISTS[name](scores, targets_of(tensors)) * tensors[loss_column(name)][0])
            return sum(terms[1:], terms[0])

        with torch.autocast(embeddings.device.type, enabled=False):
            return matryoshka(of_unit_vectors, embeddings, self.sizes)

    def with_gradient(self, embeddings: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        """Returns the loss and its gradient by `embeddings`. In-batch, its memory grows linearly with the batch."""
        leaf = embeddings.detach().float().requires_grad_()
        loss, has_in_batch = leaf.new_zeros(()), "members" not in tensors or loss_column("in_batch") in tensors
        for start in range(0, len(tensors["anchors"]) if has_in_batch else 1, _ANCHORS_AT_ONCE):
            with torch.enable_grad():
                part = self(leaf, tensors, slice(start, start + _ANCHORS_AT_ONCE))
                part.backward()
            loss += part.detach()
        assert leaf.grad is not None
        return loss, leaf.grad
