"""The rows that a classifier gets wrong."""

import itertools
from collections import Counter

import numpy as np
from torch import Tensor

from bert_engine.data.examples.examples import Examples
from bert_engine.metrics.classes import count_classes, count_sets
from bert_engine.metrics.mistakes import Analysis, Mistake, confusion_of_sets
from bert_engine.tasks.classify.decisions import Decisions


def of_numbers(examples: Examples, actual: np.ndarray, guessed: np.ndarray) -> Analysis:
    rows = enumerate(zip(actual.tolist(), guessed.tolist(), strict=True))
    return Analysis([_mistake(examples, row, *(float(f"{n:.7g}") for n in (a, g, abs(a - g)))) for row, (a, g) in rows])


def of_classes(examples: Examples, actual: np.ndarray, logits: Tensor, decisions: Decisions) -> Analysis:
    names, chances = decisions.labels, decisions.probabilities(logits)
    guessed = decisions.tuned(logits, actual).choose(logits)
    if not decisions.several:
        pairs = [(names[one], names[other]) for one, other in zip(actual.tolist(), guessed.tolist(), strict=True)]
        wrong = np.flatnonzero(actual != guessed).tolist()
        mistakes = [_mistake(examples, row, *pairs[row], float(chances[row, guessed[row]])) for row in wrong]
        return Analysis(mistakes, count_classes(actual, guessed, names), Counter(pairs))
    sureness = np.where(guessed, chances, 1 - chances) * (actual != guessed)  # A row has that of its surest error.
    mistakes = []
    for row in np.flatnonzero((actual != guessed).any(1)).tolist():
        own, given = ("|".join(itertools.compress(names, flags[row])) for flags in (actual, guessed))
        mistakes.append(_mistake(examples, row, own, given, round(float(sureness[row].max()), 7)))
    return Analysis(mistakes, count_sets(actual, guessed, names), confusion_of_sets(actual, guessed, names))


def _mistake(examples: Examples, row: int, actual: str | float, predicted: str | float, confidence: float) -> Mistake:
    return Mistake(examples["origin"].text(row), examples["excerpt"].text(row), actual, predicted, confidence)
