"""Several data sets in one run."""

import json
import shutil

import numpy as np
import pytest

from bert_engine.data.examples.mixing import MixedOrder
from bert_engine.tasks import load_config
from bert_engine.training.datasets import sizing
from tests.tasks.search.toys import scored_pairs, with_negatives
from tests.tasks.toys import paired, write
from tests.training.runs import assert_same_run, stop

SETS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [50, 7, 21]))


def test_an_epoch_has_each_example_once_in_batches_of_one_set():
    order = MixedOrder(SETS, None, 4, seed=1)
    epochs = [[order.rows(21 * epoch + step) for step in range(21)] for epoch in range(2)]
    assert order.steps_per_epoch == 21 and epochs[0][0].tolist() != epochs[1][0].tolist()
    for batches in epochs:
        assert sorted(np.concatenate(batches)) == list(range(78)) and all(len(set(SETS[one])) == 1 for one in batches)
    assert [order.size(step) for step in range(21)] == list(map(len, epochs[0]))


def test_weights_are_shares_of_the_steps():
    order = MixedOrder(SETS, [1, 3, 0], 4, seed=1)
    sets = [set(SETS[order.rows(step)].tolist()) for step in range(40)]
    assert (sets.count({0}), sets.count({1})) == (10, 30)


@pytest.fixture
def files(tmp_path):
    own = [{"left": row["query"], "right": row["positive"], "bad": row["negatives"]} for row in with_negatives(30, 5)]
    contents = {"taught": with_negatives(30, scores=True), "scored": scored_pairs(30, lowest=-1.8), "own": own}
    return [str(write(tmp_path / f"{name}.jsonl", rows)) for name, rows in contents.items()]


OWN = {"text_column": "left", "pair_column": "right", "negative_columns": ["bad"]}


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_each_set_has_its_own_columns_and_the_loss_that_it_would_have_alone(new_run, reranker, files, device, task):
    sets, still = [{"loss": "margin_mse"}, {}, OWN], {"engine.optimizer.lr": 0, "engine.precision": "fp32"}
    still |= {
        "engine.device": device,
        "data.valid": write(new_run("embed").output.parent / "v.csv", scored_pairs(5, 9)),
    }

    def losses(name, train, own):
        keys = {"data.train": json.dumps(train), "task.sets": json.dumps(own), "train.batch_size": 32}
        keys["train.micro_batch_size"] = 32
        return new_run(task, paired(2), name, reranker, **still, **keys).finish().values("loss")

    alone = [losses(f"alone-{at}", [file], [own])[0] for at, (file, own) in enumerate(zip(files, sets, strict=True))]
    assert losses("all", files, sets) == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_each_set_is_validated_and_a_stopped_run_goes_on_bit_for_bit(new_run, files, monkeypatch, capsys, task):
    keys = {"data.train": json.dumps(files), "task.sets": json.dumps([{}, {}, OWN]), "data.weights": "[2,1,1]"}
    keys |= {"train.batch_size": 8, "train.epochs": 2, "model.hidden_dropout_ratio": 0.1}
    unbroken, run = (new_run(task, paired(2), name, **keys) for name in "ab")
    stop(run, monkeypatch, 4)
    stop(run, monkeypatch, 6)
    shutil.rmtree(run.output / "cache")
    assert_same_run(run.finish(), unbroken.finish())
    assert run.values("valid_mean_score") and "Data set 3: loss" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_rows_of_many_documents_take_micro_batches_that_fit(new_run, monkeypatch, task):
    whole, cut = (new_run(task, with_negatives(30, negatives=9), name) for name in "ab")
    whole.finish()
    monkeypatch.setattr(sizing, "_BYTES_ON_A_CPU", 2 << 20)
    assert cut.finish().values("loss") == pytest.approx(whole.values("loss"), rel=1e-4)
    assert load_config(cut.output / "config.yaml").train.micro_batch_size < 8


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_a_pair_that_was_trained_on_is_not_scored_under_other_negatives(new_run, tmp_path, capsys, task):
    rows = with_negatives(20)
    valid = write(tmp_path / "valid.jsonl", [*(row | {"negatives": ["ba"]} for row in rows[:4]), *with_negatives(3, 7)])
    new_run(task, rows, **{"data.valid": valid}).finish()
    assert "the score is that of the other 3" in capsys.readouterr().out


def test_one_file_may_give_two_sets(new_run, capsys):
    rows = [row | {"title": row["anchor"][:5]} for row in paired(40)]
    run = new_run("embed", rows, **{"task.sets": "[{}, {text_column: title}]"})
    file = run.settings["data.train"]
    run.finish(**{"data.train": f"[{file}, {file}]"})
    said = capsys.readouterr().out
    assert "using 'anchor'" in said and "using 'title'" in said and "Data set 2: " in said
