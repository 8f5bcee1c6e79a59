"""Our metrics beside scikit-learn's, scipy's and seqeval's, on random answers."""

import random

import numpy as np
import pytest

from bert_engine.metrics.classes import score_classes, score_sets
from bert_engine.metrics.numbers import score_numbers
from bert_engine.metrics.thresholds import as_logits, best_threshold
from bert_engine.tasks.tag.entities import Scheme, find_entities, parse_tag, score_entities

NAMES = list("abcdefg")


@pytest.mark.parametrize("seed", range(3))
def test_classes_score_as_in_scikit_learn(seed):
    from sklearn import metrics

    draw = np.random.default_rng(seed)
    actual, guessed = draw.integers(0, 5, 60), draw.integers(1, 6, 60)  # One is never guessed, and one never occurs.
    assert score_classes(actual, guessed, NAMES).metrics == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(actual, guessed),
            "macro_f1": metrics.f1_score(actual, guessed, average="macro"),
        }
    )
    actual, guessed = draw.random((2, 60, 7)) < [0, 0.1, 0.1, 0.1, 0.2, 0.5, 0.9]
    expected = {
        f"{kind}_f1": metrics.f1_score(actual, guessed, average=kind, zero_division=0) for kind in ("macro", "micro")
    }
    expected["accuracy"] = metrics.accuracy_score(actual, guessed)
    assert score_sets(actual, guessed, NAMES).metrics == pytest.approx(expected)


def test_numbers_score_as_in_scipy_also_with_ties():
    from scipy import stats

    draw = np.random.default_rng(0)
    actual = draw.integers(0, 6, 50) / 2
    guessed = (actual + draw.normal(size=50)).round(1)
    expected = [
        stats.pearsonr(actual, guessed)[0],
        stats.spearmanr(actual, guessed)[0],
        ((actual - guessed) ** 2).mean(),
    ]
    assert list(score_numbers(actual, guessed).metrics.values()) == pytest.approx(expected)
    assert score_numbers(actual, np.ones(50)).metrics["pearson"] == 0


@pytest.mark.parametrize("roles", ["BI", "BIES"])
def test_entities_score_as_in_seqeval_also_for_tags_out_of_order(roles):
    from seqeval import metrics

    draw = random.Random(0)
    names = ["O", "O", *(f"{role}-{kind}" for role in roles for kind in ("PER", "creative-work"))]
    actual = [draw.choices(names, k=draw.randint(1, 12)) for _ in range(200)]
    guessed = [[tag if draw.random() < 0.8 else draw.choice(names) for tag in tags] for tags in actual]
    sides = ([[*map(parse_tag, tags)] for tags in side] for side in (actual, guessed))
    ours = score_entities((one, find_entities(one), two, find_entities(two)) for one, two in zip(*sides, strict=True))
    names = ("precision", "recall", "f1", "accuracy")
    assert ours.metrics == pytest.approx({name: getattr(metrics, f"{name}_score")(actual, guessed) for name in names})


def test_a_word_without_a_token_is_outside_unless_an_entity_goes_on_across_it():
    tags = Scheme(["O", "B-PER", "I-PER"]).read(np.array([-1, 1, -1, -1, 2, -1, 1, -1]))
    assert find_entities(tags) == [("PER", 1, 5), ("PER", 6, 7)]


def test_the_report_starts_with_the_weakest_class_and_keeps_names_as_text():
    details = score_classes(np.array([0, 0, 1, 1, 2]), np.array([0, 0, 1, 0, 0]), ["a", "b", "\x1b[2J"]).details
    assert [line.split()[:2] for line in details[1:-1]] == [["\\x1b[2J", "0.000"], ["a", "0.667"], ["b", "0.667"]]


def test_the_report_has_the_score_of_always_guessing_and_warns_of_a_model_that_does():
    scores = score_classes(np.array([0, 1, 1, 1]), np.array([1, 1, 1, 1]), ["a", "b"])
    assert (
        "'b' would score accuracy {accuracy:.4f}  macro_f1 {macro_f1:.4f}".format(**scores.metrics)
        in scores.details[-2]
    )
    assert "gives only one class, 'b'" in scores.details[-1]


@pytest.mark.parametrize("average", ["binary", "macro"])
def test_no_threshold_scores_higher_than_the_tuned_one(average):
    from sklearn.metrics import f1_score

    draw = np.random.default_rng(0)
    actual = draw.random(60) < 0.2
    logits = (draw.normal(size=60) + 2 * actual - 4).round(1)
    tuned = as_logits(np.array(best_threshold(logits, actual, average == "macro")))
    scores = [f1_score(actual, logits > cut, average=average) for cut in (tuned, *set(logits), -99)]
    assert scores[0] == pytest.approx(max(scores))
