"""From a classifier's logits to its labels, and their scores."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from bert_engine.metrics import Scores
from bert_engine.metrics.classes import score_classes, score_sets
from bert_engine.metrics.thresholds import as_logits, best_threshold
from bert_engine.support.errors import UserError, printable
from bert_engine.tasks.answers import Answers, ByName, Chosen, Plain, rounded

Threshold = float | str | tuple[float, ...]

_SHOWN = 8


def reordered(threshold: Threshold, order: Sequence[str], labels: Sequence[str], several: bool) -> Threshold:
    """Returns for `labels` the thresholds that were given for the same names in another `order`."""
    if isinstance(threshold, str) or tuple(order) == tuple(labels):
        return threshold
    if not several:  # The other class is the second now.
        return tuple(1 - one for one in threshold) if isinstance(threshold, tuple) else 1 - threshold
    if isinstance(threshold, tuple) and len(threshold) == len(order):
        return tuple(threshold[order.index(name)] for name in labels)
    return threshold


@dataclass(frozen=True)
class Decisions:
    """Several labels have a threshold each. Two classes have one, for the second, and more have none."""

    labels: Sequence[str]
    several: bool
    threshold: Threshold

    @property
    def names(self) -> Sequence[str]:
        """Those of the labels that have a threshold."""
        return self.labels if self.several else self.labels[1:] if len(self.labels) == 2 else ()

    def check(self) -> None:
        if self.names and isinstance(self.threshold, tuple) and len(self.threshold) != len(self.names):
            raise UserError(
                f"task.threshold must be one number, or one for each of {len(self.names)} labels; "
                f"got {len(self.threshold)}"
            )

    def choose(self, logits: Tensor) -> np.ndarray:
        """Returns an id for each row, or with several labels a row of flags."""
        if not self.names:
            return logits.argmax(1).numpy()
        if isinstance(self.threshold, str):
            raise UserError("task.threshold=auto needs labels to tune on, as in evaluate; give predict a number")
        above = self._margins(logits) > as_logits(np.array(self.threshold))
        return above if self.several else above[:, 0].astype(np.int64)

    def centred(self, logits: Tensor) -> Tensor:
        """Returns logits that give the same labels under thresholds of 0.5."""
        shifts = np.zeros(len(self.labels), np.float32)
        if self.names:
            shifts[-len(self.names) :] = as_logits(np.array(self.threshold))
        return logits - logits.new_tensor(shifts)

    def tuned(self, logits: Tensor, actual: np.ndarray) -> "Decisions":
        """Returns these with the best thresholds for some rows, if they are to be tuned."""
        if self.threshold != "auto" or not self.names:
            return self
        columns = zip(self._margins(logits).T, actual.reshape(len(actual), -1).T, strict=True)
        return replace(self, threshold=tuple(best_threshold(*column, not self.several) for column in columns))

    def score(self, logits: Tensor, actual: np.ndarray) -> Scores:
        tuned = self.tuned(logits, actual)
        scores = (score_sets if self.several else score_classes)(actual, tuned.choose(logits), self.labels)
        if tuned is self or not isinstance(found := tuned.threshold, tuple):
            return scores
        shown = [f"{printable(name)} {value:.4g}" for name, value in zip(self.names[:_SHOWN], found, strict=False)]
        line = f"Thresholds: {', '.join(shown)}{', ...' * (len(found) > _SHOWN)}. They are tuned on these rows, so "
        details = [*scores.details, f"{line}new ones will score somewhat lower"]
        return Scores(scores.metrics, details, {"task.threshold": list(found) if self.several else found[0]})

    def probabilities(self, logits: Tensor) -> np.ndarray:
        return rounded(logits.sigmoid() if self.several else logits.softmax(1))

    def answers(self, logits: Tensor) -> Answers:
        chances, chosen = ByName.of(self.labels, self.probabilities(logits)), self.choose(logits)
        if self.several:
            names = [list(itertools.compress(self.labels, row)) for row in chosen.tolist()]
            return {"labels": Plain(names, [""]), "probabilities": chances}
        score = np.take_along_axis(chances.values, chosen[:, None], 1)[:, 0]
        return {"label": Chosen(self.labels, chosen), "score": score, "probabilities": chances}

    def _margins(self, logits: Tensor) -> np.ndarray:
        return (logits if self.several else logits[:, 1:] - logits[:, :1]).numpy()
