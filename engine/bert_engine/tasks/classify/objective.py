"""The loss of each kind of label, and the weights of its examples."""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bert_engine.data.batches import BatchShape, PackedBatch, Padded
from bert_engine.data.examples.examples import Examples
from bert_engine.tasks.classify.config import Kind
from bert_engine.tasks.scale import Scale


def soft_targets(examples: Examples) -> np.ndarray | None:
    """Returns those that are trained on, if any are: a teacher's, or else the file's."""
    return next((examples[name].values for name in ("taught", "soft") if name in examples), None)


@dataclass(frozen=True)
class Objective:
    """Class weights are torch's: `weight` of `cross_entropy`, and for several labels `pos_weight`.

    They and the rows' weights bear on training alone, so that a validation loss is the one that `evaluate` gives.
    """

    kind: Kind
    width: int
    scale: Scale = field(default_factory=Scale)
    class_weights: np.ndarray | None = None

    def hard_targets(self, examples: Examples) -> np.ndarray:
        """Returns an id for each example, or a row of flags, or its number in the user's units."""
        found = examples["targets"]
        if self.kind != "multi":
            return found.values.astype(np.int64) if self.kind == "single" else found.values
        flags = np.zeros((examples.count, self.width), bool)
        flags[found.owners, found.values] = True
        return flags

    def weight(self, examples: Examples) -> np.ndarray:
        weights = examples["weights"].values.astype(np.float64) if "weights" in examples else np.ones(examples.count)
        by_class = self.class_weights is not None and self.kind == "single" and soft_targets(examples) is None
        return weights * self.class_weights[examples["targets"].values] if by_class else weights  # type: ignore[index]

    def tensors(self, examples: Examples, shape: BatchShape) -> dict[str, Padded]:
        targets, weights, own = self._targets(examples), self.weight(examples), {}
        if self.class_weights is not None and self.kind == "multi":
            own["positive_weights"] = Padded(self.class_weights, self.width)
        elif self.class_weights is not None and soft_targets(examples) is not None:
            targets = targets * self.class_weights
        shares = (weights / (weights.sum() or 1)).astype(np.float32)
        return own | {"targets": Padded(targets, shape.sequences, 0), "shares": Padded(shares, shape.sequences, 0)}

    def loss(self, logits: Tensor, batch: PackedBatch) -> Tensor:
        positive = batch["positive_weights"] if "positive_weights" in batch else None  # noqa: SIM401
        return (self._losses(logits, batch["targets"], positive) * batch["shares"]).sum()

    def validation_loss(self, examples: Examples, logits: Tensor) -> float:
        return self._losses(logits, torch.from_numpy(self._targets(examples.without("taught")))).double().mean().item()

    def in_user_units(self, logits: Tensor) -> Tensor:
        return logits[:, 0].double() * self.scale.std + self.scale.mean

    def _targets(self, examples: Examples) -> np.ndarray:
        soft = soft_targets(examples)
        if self.kind == "number":
            numbers = examples["targets"].values[:, None] if soft is None else soft
            return ((numbers.astype(np.float64) - self.scale.mean) / self.scale.std).astype(np.float32)
        if soft is not None:
            return soft
        return self.hard_targets(examples).astype(np.int64 if self.kind == "single" else np.float32)

    def _losses(self, logits: Tensor, targets: Tensor, positive_weights: Tensor | None = None) -> Tensor:
        if self.kind == "single":
            return F.cross_entropy(logits, targets, reduction="none")
        if self.kind == "number":
            return (logits - targets).square().mean(1)
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=positive_weights).mean(
            1
        )
