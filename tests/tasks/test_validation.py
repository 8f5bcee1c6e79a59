"""A run validates on rows that it has not seen, and reports the scores of the model that it keeps."""

import functools
import random
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

import bert_engine
from bert_engine.cli import main
from bert_engine.data.examples.examples import Ragged
from bert_engine.data.examples.holdout import connect, hold_out
from bert_engine.data.inputs import find_inputs
from bert_engine.support.errors import UserError
from bert_engine.tasks import load_config
from bert_engine.training.datasets.splits import read_splits
from tests.tasks.answer.questions import asked
from tests.tasks.toys import WORDS, evaluate, labelled, paired, said, tagged, task_of, write

MAKE = {"classify": labelled, "tag": tagged, "embed": paired}


@pytest.fixture
def split(bert, tmp_path):
    def with_sides(name, rows, valid=None, **settings):
        settings |= {"data.valid": write(tmp_path / "valid.jsonl", valid)} if valid else {}
        settings["data.train"] = write(tmp_path / "train.jsonl", rows)
        task = task_of(name, bert, **settings)
        _, splits = read_splits(task, find_inputs(task.data, []), load_config(name, settings))
        return task, *([task.tokenizer.decode(side["ids"][row]) for row in range(side.count)] for side in splits)

    return with_sides


@pytest.mark.parametrize("name", MAKE)
def test_copies_stay_on_one_side_of_a_share(split, name):
    _, train, valid = split(name, MAKE[name](90) * 3, **{"data.valid": "0.3"})
    assert not set(train) & set(valid) and len(valid) == pytest.approx(81, abs=12)


@pytest.mark.parametrize(
    ("name", "rows", "settings"),
    [
        (
            "classify",
            [{"text": a, "second": b, "label": n % 2} for a in WORDS for n, b in enumerate(WORDS[:4])],
            {"data.pair_column": "second"},
        ),
        (
            "classify",
            [{"text": f"{a} {b}", "user": a, "label": n % 2} for a in WORDS for n, b in enumerate(WORDS[:4])],
            {"data.group_column": "user"},
        ),
        (
            "tag",
            [{"words": [a, b], "tags": ["O", "B-X"], "user": a} for a in WORDS for b in WORDS[:4]],
            {"data.group_column": "user"},
        ),
        ("embed", [{"query": a, "positive": f"{b} {a}"} for a in WORDS for b in WORDS[:4]], {}),
    ],
)
def test_the_rows_of_a_query_or_a_group_stay_on_one_side(split, name, rows, settings):
    _, *sides = split(name, rows, **settings)
    train, valid = ({text.split()[1] for text in side} for side in sides)
    assert valid and not train & valid


def test_a_pair_and_its_reverse_stay_on_one_side(split):
    pairs = [(row["anchor"], row["positive"]) for row in paired(40)]
    rows = [{"text1": a, "text2": b, "score": n % 5} for n, one in enumerate(pairs) for a, b in (one, one[::-1])]
    _, *sides = split("embed", rows)
    train, valid = ({tuple(sorted(text.split())) for text in side} for side in sides)
    assert valid and not train & valid


def test_texts_that_the_tokenizer_cannot_tell_apart_are_no_copies(split):
    task, train, valid = split("classify", [{"text": f"x{number} y", "label": number % 2} for number in range(40)])
    assert (len(train), len(valid)) == (32, 8) and "50% of the tokens of data.train are unknown" in said(task)


def test_groups_join_through_any_key_and_a_huge_one_is_trained_on():
    assert connect(Ragged.of([[1], [2], [3, 1], [], [2, 4], [4, 3]])).tolist() == [0, 0, 0, 1, 0, 0]
    held = hold_out(Ragged.cut(np.arange(100) % 2), np.array([0] * 80 + [1] * 10 + [2] * 10))
    assert held.sum() == 20 and not held[:80].any()


@pytest.mark.parametrize("name", MAKE)
def test_rows_that_both_files_have_are_scored_only_where_they_are_not_trained_on(split, name):
    rows = [row for row in MAKE[name](90) if len(str(row)) > 48]
    task, train, valid = split(name, rows[3:], rows[:6])
    assert len(valid) == 3 and "3 of its 6 examples are also in data.train" in said(task)
    for given in (rows[:6], rows):
        _, train, valid = split(name, rows, given)
        assert not set(train) & set(valid) and len(train) + len(valid) == len(rows)


def test_random_labels_on_repeated_rows_score_near_chance(new_run):
    draw = random.Random(0)
    rows = [{"text": " ".join(draw.sample(WORDS, 4)), "label": draw.choice("ab")} for _ in range(100)]
    settings = {"train.epochs": 15, "data.valid": 0.4, "train.keep_best": False, "train.valid_every": 500}
    run = new_run("classify", rows * 4, **settings).finish()
    assert run.values("loss")[-1] < 0.1 and 0.3 < run.values("valid_accuracy")[-1] < 0.7


@pytest.mark.parametrize("name", [*MAKE, "number", "rerank", "answer"])
def test_the_report_the_result_and_each_copy_of_the_model_have_the_same_scores(new_run, tmp_path, capsys, name):
    others = {"number": priced, "rerank": functools.partial(paired, negatives=3), "answer": asked}
    task, make = "classify" if name == "number" else name, (MAKE | others)[name]
    valid = write(tmp_path / "valid.jsonl", [row for row in make(45, 1) if len(str(row)) > 48])
    run = new_run(task, make(90), **{"data.valid": valid, "train.epochs": 4, "train.valid_every": 2})
    worst = "precision" if name == "tag" else "loss"  # Any metric must do, and these do not favour the last step.
    result = bert_engine.train(task, run.settings | {"train.best_metric": worst, "engine.optimizer.lr": 0.03})
    report = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Keeping"))
    kept = {key.removeprefix("valid_"): value for key, value in result.metrics.items() if key.startswith("valid_")}
    assert f"step {result.metrics['step']}:" in report and all(f"{k} {v:.4f}" in report for k, v in kept.items())
    assert main(["export", str(run.output), "--output", str(tmp_path / "exported")]) == 0
    for model in (shutil.copytree(run.model, tmp_path / "copy"), tmp_path / "exported"):
        assert evaluate(capsys, model, valid) == pytest.approx(kept, rel=1e-4, abs=1e-6)


def priced(count, seed=0):
    return [row | {"label": 2000.5 + 40 * len(row["label"])} for row in labelled(count, seed)]


def test_a_source_that_training_makes_worse_is_kept(new_run, tmp_path, capsys):
    valid = write(tmp_path / "valid.csv", labelled(60, 1))
    source = new_run("classify", name="source", **{"train.epochs": 8, "train.batch_size": 16}).finish().model
    wrong = [row | {"label": {"art": "news", "news": "sport", "sport": "art"}[row["label"]]} for row in labelled(90, 2)]
    run = new_run("classify", wrong, model=source, **{"data.valid": valid, "train.epochs": 2})
    assert bert_engine.train("classify", run.settings).metrics["step"] == 0
    assert "The source model won" in capsys.readouterr().out
    assert main(["export", str(run.output)]) == main(["export", str(run.output), "--step", "6"]) == 0
    weights = [
        load_file(one / "model.safetensors")["classifier.weight"]
        for one in (run.model, run.output / "model-0", run.output / "model-6")
    ]
    assert [one.equal(load_file(source / "model.safetensors")["classifier.weight"]) for one in weights] == [
        True,
        True,
        False,
    ]


def test_a_metric_that_the_task_lacks_is_refused_with_those_that_it_has(new_run, capsys):
    run = new_run("classify", **{"train.best_metric": "f1"})
    assert "must be one of loss, accuracy, macro_f1" in run.refusal(capsys)
    assert run.finish(**{"train.best_metric": "accuracy"}).model.exists()


def test_a_file_of_nothing_but_copies_is_refused_and_other_rows_to_validate_on_mend_that(split):
    rows = [{"text": "ba be", "label": "a"}, {"text": "bi bo", "label": "b"}] * 10
    with pytest.raises(UserError, match="20 examples form only 2 groups"):
        split("classify", rows)
    assert len(split("classify", rows, [{"text": "ba", "label": "a"}])[1]) == 20


def test_models_that_take_other_rows_for_copies_are_validated_on_nearly_the_same(split):
    rows = [{"text": f"{a} {b}", "label": n % 2} for a in WORDS[:20] for n, b in enumerate(WORDS[:20])]
    rows.insert(1, {"text": f"{rows[0]['text']} ko", "label": 0})  # It is a copy once it is cut.
    whole, cut = (set(split("classify", rows, **{"data.seq_length": length})[2]) for length in (8, 4))
    assert len(whole) >= 50 and len(whole - cut) <= 2
