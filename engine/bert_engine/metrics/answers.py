"""Exact match and F1 of answers, as SQuAD defines them."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bert_engine.metrics import Scores

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def score_answers(given: Sequence[str], right: Sequence[Sequence[str]]) -> Scores:
    """Each answer is compared with the closest of its right ones. Where there is none, the empty answer is right."""
    each = np.array([_scores(answer, golds or [""]) for answer, golds in zip(given, right, strict=True)])
    has_answer, details = np.array(list(map(bool, right))), []
    if not has_answer.all():
        for name, rows in (("with an answer", each[has_answer]), ("without one", each[~has_answer])):
            if len(rows):
                details.append(
                    f"Questions {name} ({len(rows):,}): exact_match {{:.4f}}  f1 {{:.4f}}".format(*rows.mean(0))
                )
    return Scores(dict(zip(("exact_match", "f1"), each.mean(0).tolist(), strict=True)), details)


def _scores(answer: str, golds: Sequence[str]) -> tuple[float, float]:
    words, others = _words(answer), list(map(_words, golds))
    return float(words in others), max(_f1(words, other) for other in others)


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(words: list[str], gold: list[str]) -> float:
    if not words or not gold:
        return float(words == gold)
    return 2 * (Counter(words) & Counter(gold)).total() / (len(words) + len(gold))
