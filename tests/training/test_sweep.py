"""Sweeps, folds and runs that end early."""

import csv
import os
import runpy
import signal
import statistics
import sys
import weakref

import numpy as np
import pytest

import bert_engine
from bert_engine.cli import main
from bert_engine.data.examples.examples import Ragged
from bert_engine.data.examples.holdout import assign_folds
from bert_engine.runtime.engine import Engine
from bert_engine.tasks.classify.task import TASK as Classify
from bert_engine.training.sweep.grid import plan_trials
from tests.tasks.conftest import bert, model_of  # noqa: F401
from tests.tasks.toys import Run, labelled, paired, refusal, write
from tests.training.runs import ROOT, before_micro_batch


@pytest.fixture
def run(bert, tmp_path):  # noqa: F811
    settings = {"train.steps": 4, "train.valid_every": 1, "train.batch_size": 16}
    return Run("classify", bert, write(tmp_path / "train.csv", labelled(90)), tmp_path / "out", settings)


def sweep(run, *options):
    tried = {option.partition("=")[0] for option in options}
    arguments = [word for word in run.arguments("sweep") if word.partition("=")[0] not in tried]
    return [*arguments, *(word for option in options for word in (["--try", option] if "=" in option else [option]))]


def summary(run):
    with (run.output / "summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def model_files(folder):
    return {path.name: path.read_bytes() for path in (folder / "model").iterdir()}


def test_a_stopped_sweep_reads_once_and_gives_the_models_of_runs_alone(run, monkeypatch, capsys, tmp_path, device):
    run.settings["engine.device"] = device.type
    command, learn, reads = sweep(run, "engine.optimizer.lr=[1e-5,1e-2]", "engine.seed=[0,1]"), Classify.learn, []
    with monkeypatch.context() as patch:
        patch.setattr(Classify, "learn", lambda *arguments: reads.append(1) or learn(*arguments))
        before_micro_batch(patch, 11, lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert main(command) == 128 + signal.SIGTERM
    assert len(reads) == 1 and [row["status"] for row in summary(run)] == ["finished"] * 2 + ["waiting"] * 2
    written = (run.output / "lr-1e-5_seed-0/model/model.safetensors").stat().st_mtime_ns
    assert main(command) == 0
    assert (run.output / "lr-1e-5_seed-0/model/model.safetensors").stat().st_mtime_ns == written
    rows, shown = summary(run), capsys.readouterr().out
    scores = [float(row["valid_macro_f1"]) for row in rows]
    assert scores == sorted(scores, reverse=True) and f"The best run is {run.output / rows[0]['run']}" in shown
    fast = [score for score, row in zip(scores, rows, strict=True) if row["engine.optimizer.lr"] == "1e-2"]
    assert f"{statistics.mean(fast):.4f} ± {statistics.stdev(fast):.4f} over 2 runs  engine.optimizer.lr=1e-2" in shown
    for row in rows:
        keys = {key: row[key] for key in ("engine.optimizer.lr", "engine.seed")}
        alone = bert_engine.train("classify", run.settings | keys | {"output": tmp_path / row["run"]})
        assert model_files(alone.output) == model_files(run.output / row["run"])
        assert alone.metrics["valid_macro_f1"] == float(row["valid_macro_f1"])


def test_a_run_that_diverges_does_not_end_a_sweep_over_folds(run, tmp_path):
    assert main(sweep(run, "engine.optimizer.lr=[1e9,1e-3]", "--folds", "2")) == 0
    rows = summary(run)
    assert [row["status"] for row in rows] == ["finished"] * 2 + ["diverged"] * 2
    assert {row["data.fold"] for row in rows[:2]} == {"1/2", "2/2"}
    keys = {"engine.optimizer.lr": 1e-3, "data.fold": "2/2", "output": tmp_path / "alone"}
    alone = bert_engine.train("classify", run.settings | keys)
    assert model_files(alone.output) == model_files(run.output / "lr-1e-3_fold-2of2")


def test_a_run_leaves_no_engine_behind_for_the_next(run, monkeypatch):
    engines, init = [], Engine.__init__

    def checking(engine, *arguments, **options):
        assert [one() for one in engines] == [None] * len(engines)
        engines.append(weakref.ref(engine))
        init(engine, *arguments, **options)

    monkeypatch.setattr(Engine, "__init__", checking)
    assert main(sweep(run, "engine.optimizer.lr=[1e9,1e-3,2e-3]")) == 0 and len(engines) == 3


def test_folds_keep_groups_whole_and_spread_each_class():
    classes, groups = np.repeat([0, 1, 2], [100, 20, 5]), np.r_[np.arange(100) // 2, 50 + np.arange(25)]
    folds = assign_folds(Ragged.cut(classes), groups, 5)
    assert [np.bincount(classes[folds == fold]).tolist() for fold in range(5)] == [[20, 4, 1]] * 5
    assert (folds[:100:2] == folds[1:100:2]).all()


def test_folds_of_one_class_are_refused_and_fewer_folds_run(run, tmp_path, capsys):
    rows = [row | {"label": "rare" if at < 2 else "usual"} for at, row in enumerate(labelled(30))]
    write(tmp_path / "train.csv", rows)
    assert "has only one class" in refusal(capsys, *sweep(run, "--folds", "3"))
    assert main(sweep(run, "--folds", "2")) == 0


def test_a_tried_value_stays_text_and_names_no_other_folder(run):
    write(run.settings["data.train"], [row | {"=1+1": "", "../../x": ""} for row in labelled(90)])
    assert main(sweep(run, "data.ignore_columns=['=1+1','../../x']")) == 0
    assert {row["data.ignore_columns"] for row in summary(run)} == {"'=1+1", "../../x"}
    assert all((run.output / row["run"]).resolve().parent == run.output for row in summary(run))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "needs something to vary"),
        (["engine.seed=0,1"], "a list in brackets"),
        (["engine.sed=[0]"], "did you mean engine.seed"),
        (["engine.optimizer.lr=[1e-4,0.0001]"], "two of the values are the same"),
        (["engine.optimizer.lr=[1e-4,-1]"], "engine.optimizer.lr must be"),
        (["data.valid=[0.2]", "--folds", "3"], "leave data.valid out"),
        (["--folds", "500"], "too few for 500 folds"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(run, capsys, options, message):
    assert message in refusal(capsys, *sweep(run, *options))
    assert not list(run.output.glob("*/checkpoints"))


def test_a_sweep_spares_a_summary_that_it_did_not_write(run, capsys):
    run.output.mkdir()
    (run.output / "summary.csv").write_text("text,label\n")
    assert "would overwrite" in refusal(capsys, *sweep(run, "engine.seed=[0]"))


def test_a_sweep_keeps_the_rows_of_an_earlier_one(run):
    assert main(sweep(run, "engine.seed=[0]")) == 0
    (first,) = summary(run)
    assert main(sweep(run, "engine.optimizer.lr=[1e-3,1e-2]")) == 0
    *own, last = summary(run)
    assert len(own) == 2 and last == first | {"status": "earlier sweep", "engine.optimizer.lr": ""}


def test_a_sweeps_folder_is_told_from_a_model(run):
    assert main(sweep(run, "engine.seed=[0]")) == 0
    with pytest.raises(ValueError, match="holds a sweep; name one of its runs"):
        bert_engine.load(run.output)


def test_patience_ends_a_run_which_goes_on_if_given_more(run, capsys):
    run.settings |= {"train.steps": 40, "engine.optimizer.lr": 0.03, "train.patience": 2}
    result = bert_engine.train("classify", run.settings)
    last = run.checkpoints()[-1]
    assert last == result.metrics["step"] + 2 < 40 and f"Ending early, at step {last}" in capsys.readouterr().out
    before = run.files()
    assert run.finish().files() == before and "The run is finished" in capsys.readouterr().out
    (run.model / "model.safetensors").rename(run.output / "weights")  # as if it was killed before it wrote them
    run.model.rename(run.output / "earlier")
    assert run.finish().checkpoints()[-1] == last
    assert (run.model / "model.safetensors").read_bytes() == (run.output / "weights").read_bytes()
    assert run.finish(**{"train.patience": 4}).checkpoints()[-1] >= last + 2


def test_a_callback_gets_each_validation_and_may_end_the_run(run):
    seen = []
    result = bert_engine.train("classify", run.settings, callback=lambda one: seen.append(one) or one["step"] == 2)
    assert [(one["step"], one["valid_loss"]) for one in seen] == run.series("valid_loss") and len(seen) == 3
    assert run.checkpoints() == [2] and (result.model / "model.safetensors").is_file()


@pytest.mark.parametrize(("returned", "last"), [(17, 4), ({"step": 1}, 4), (np.True_, 1)])
def test_only_true_from_a_callback_ends_the_run(run, returned, last):
    bert_engine.train("classify", run.settings, callback=lambda one: one["step"] and returned)
    assert run.checkpoints() == [last]


def test_the_example_of_optuna_runs(run, monkeypatch, capsys):
    pytest.importorskip("optuna")
    arguments = [run.settings["model.init_from"], run.settings["data.train"], "--trials=2", f"--output={run.output}"]
    monkeypatch.setattr(sys, "argv", ["optuna_search.py", *map(str, arguments)])
    study = runpy.run_path(str(ROOT / "examples/optuna_search.py"))["study"]
    assert [len(trial.intermediate_values) for trial in study.trials] == [4, 4]
    assert f"Macro F1 {study.best_value:.4f}" in capsys.readouterr().out


def test_a_run_with_other_metrics_has_not_failed(run, tmp_path, capsys):
    rows = [row | {"length": len(row["text"]) + 0.5} for row in labelled(90)]
    run.settings["data.train"] = write(tmp_path / "both.csv", rows)
    assert main(sweep(run, "data.label_column=[label,length]")) == 0
    shown = capsys.readouterr().out
    assert "(1 of 1 finished without macro_f1)  data.label_column=length" in shown and "failed" not in shown


def test_a_sweep_asks_the_hub_for_its_source_once(run, bert, monkeypatch):  # noqa: F811
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or str(bert))
    run.settings["model.init_from"] = "someone/model"
    assert main(sweep(run, "engine.seed=[0,1,2]")) == 0
    assert asked == ["someone/model"]


@pytest.mark.parametrize("option", ["task.negatives=[1,2]", "data.train=[a.jsonl,b.jsonl]"])
def test_runs_are_not_ranked_by_different_held_out_rows(bert, tmp_path, capsys, option):  # noqa: F811
    run = Run("rerank", bert, tmp_path / "a.jsonl", tmp_path / "out", {})
    assert "name a file as data.valid" in refusal(capsys, *sweep(run, option))


def test_runs_are_not_ranked_under_different_masks(tmp_path):
    keys, tries = ["data.train=x", f"output={tmp_path}"], ["data.mask_ratio=[0.15,0.3]"]
    with pytest.raises(ValueError, match=r"name one data\.valid_mask_ratio"):
        plan_trials("continue", keys, tries, None)
    assert len(plan_trials("continue", [*keys, "data.valid_mask_ratio=0.15"], tries, None)) == 2


def test_runs_with_fewer_negatives_are_validated_on_all(bert, tmp_path):  # noqa: F811
    rows = [row | {"negatives": ["ba", "be", "bi"]} for row in paired(30)]
    train, valid = write(tmp_path / "a.jsonl", rows[:20]), write(tmp_path / "b.jsonl", rows[20:])
    run = Run("rerank", bert, train, tmp_path / "out", {"data.valid": valid, "train.steps": 1})
    assert main(sweep(run, "task.negatives=[1,3]")) == 0
    for row in summary(run):
        model = bert_engine.load(run.output / row["run"], {"engine.device": "cpu"})
        assert float(row["valid_loss"]) == pytest.approx(model.evaluate(valid)["loss"], abs=1e-4)
        assert float(row["valid_loss"]) == pytest.approx(np.log(4), abs=0.1)
