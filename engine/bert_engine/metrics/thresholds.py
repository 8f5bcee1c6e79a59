"""The probability above which a label is given."""

import numpy as np

_NEAREST = 1e-12  # to 0 and to 1


def as_logits(thresholds: np.ndarray) -> np.ndarray:
    return np.log(thresholds) - np.log1p(-thresholds)


def best_threshold(logits: np.ndarray, actual: np.ndarray, both_classes: bool) -> float:
    """Returns the one with the highest F1 of the label, or with `both_classes` the highest macro F1.

    It lies halfway between two rows' logits. Of equals it is the nearest to 0.5, which a label without rows keeps.
    """
    positives, count = int(actual.sum()), len(actual)
    if not positives or (both_classes and positives == count):
        return 0.5
    order = np.argsort(-logits, kind="stable")
    ranked = logits[order].astype(np.float64)
    cuts = np.append((ranked[:-1] + ranked[1:])[ranked[:-1] > ranked[1:]] / 2, [0.0, ranked[-1] - 1])
    given = np.searchsorted(-ranked, -cuts)
    right = np.append(0, np.cumsum(actual[order]))[given]
    merit = 2 * right / (positives + given)
    if both_classes:
        merit += 2 * (count - given - positives + right) / (2 * count - given - positives)
    best = min(cuts[merit == merit.max()], key=abs)
    return float(np.clip(0.5 * (1 + np.tanh(best / 2)), _NEAREST, 1 - _NEAREST))
