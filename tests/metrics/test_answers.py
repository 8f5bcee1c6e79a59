import pytest

from bert_engine.metrics.answers import score_answers


@pytest.mark.parametrize(
    ("answer", "right", "exact_match", "f1"),
    [
        ("The  Denver Broncos!", ["Carolina", "denver broncos"], 1, 1),
        ("Denver", ["Denver Broncos", "the Broncos of Denver"], 0, 2 / 3),
        ("no no yes", ["no maybe"], 0, 0.4),
        ("theory", ["ory"], 0, 0),
        ("", [], 1, 1),
        ("Denver", [], 0, 0),
        ("", ["Denver"], 0, 0),
    ],
)
def test_an_answer_is_scored_against_the_closest_right_one(answer, right, exact_match, f1):
    assert score_answers([answer], [right]).metrics == pytest.approx({"exact_match": exact_match, "f1": f1})


def test_questions_without_an_answer_are_also_scored_apart():
    assert score_answers(["x", "y", ""], [["x"], [], []]).details == [
        "Questions with an answer (1): exact_match 1.0000  f1 1.0000",
        "Questions without one (2): exact_match 0.5000  f1 0.5000",
    ]
