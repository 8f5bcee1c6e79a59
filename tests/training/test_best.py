"""Epochs, the best model and the closing report, on masked LM with a metric that the test dictates."""

import signal

import pytest

from bert_engine.cli import main
from bert_engine.metrics import Scores
from bert_engine.tasks.masked_lm.task import MaskedLM
from bert_engine.training.datasets.corpus import CorpusData
from bert_engine.training.loop import Loop
from bert_engine.training.signals import Stopped
from tests.training.runs import assert_same_run, stop

SETTINGS = {"engine.schedule": "{name: constant, warmup_ratio: 0}", "train.valid_every": 1, "train.keep_checkpoints": 1}


@pytest.fixture(autouse=True)
def scores(monkeypatch):
    """By step. A callable among them is called for its value."""
    by_step, score = {1: 0.2, 2: 0.9, 3: 0.9, 4: 0.8, 5: float("nan")}, MaskedLM.score
    steps, validate = [0], Loop._validate

    def counting(loop, *arguments, **options):
        steps[0] = loop._trainer.steps
        validate(loop, *arguments, **options)

    def dictated(task, *arguments):
        value = by_step.get(steps[0], 0.1)
        metrics = score(task, *arguments).metrics | {"f1": value() if callable(value) else value}
        return Scores(metrics, [f"Details of step {steps[0]}"])

    monkeypatch.setattr(Loop, "_validate", counting)
    monkeypatch.setattr(CorpusData, "unit", "examples")
    monkeypatch.setattr(MaskedLM, "metric", "f1")
    monkeypatch.setattr(MaskedLM, "score", dictated)
    return by_step


def same_weights(run, other):
    return all(tensor.equal(other.weights()[name]) for name, tensor in run.weights().items())


def test_the_model_is_the_best_with_the_lowest_loss_and_the_report_is_about_it(new_run, capsys):
    run = new_run(**SETTINGS).finish()
    report = capsys.readouterr().out.splitlines()[-3:-1]
    assert report[0].startswith("Keeping the best model, that of step 3") and report[1] == "Details of step 3"
    assert same_weights(run, new_run("short", **SETTINGS).finish(**{"train.steps": 3}))
    assert run.checkpoints() == [6]
    assert not same_weights(run, new_run("last", **SETTINGS).finish(**{"train.keep_best": False}))
    assert "Details of step 6" in capsys.readouterr().out


def test_a_metric_that_is_a_loss_is_best_when_lowest(new_run, monkeypatch, capsys):
    monkeypatch.setattr(MaskedLM, "metric", "loss")
    step, _ = min(new_run(**SETTINGS).finish().series("valid_loss"), key=lambda point: point[1])
    assert f"that of step {step}:" in capsys.readouterr().out


@pytest.mark.parametrize("micro_batch", [3, 4, 6])
def test_the_best_model_outlives_a_stop(new_run, monkeypatch, micro_batch):
    run = stop(new_run(**SETTINGS), monkeypatch, micro_batch)
    assert_same_run(run.finish(), new_run("unbroken", **SETTINGS).finish())


def test_the_best_model_outlives_a_stop_in_its_validation_and_another_right_after(new_run, monkeypatch, scores):
    def interrupted():
        scores[3] = 0.9
        raise Stopped(signal.SIGTERM)

    run, scores[3] = new_run(**SETTINGS), interrupted
    assert main(run.arguments()) == 128 + signal.SIGTERM
    assert stop(run, monkeypatch, micro_batch=1).checkpoints() == [3]
    assert_same_run(run.finish(), new_run("unbroken", **SETTINGS).finish())


def test_only_the_best_weights_that_a_checkpoint_needs_stay_on_disk(new_run, scores, capsys):
    scores |= {1: 0.5, 2: 0.1}
    run = new_run(**SETTINGS).finish()
    (file,) = run.output.glob("checkpoints/best-*")
    file.write_text("")
    assert f"{file}" in run.refusal(capsys, **{"train.steps": 7})
    assert run.finish(**{"train.steps": 7, "train.keep_best": False}).checkpoints() == [7]


def test_an_epoch_is_an_interval_and_examples_are_counted(new_run):
    settings = {"train.valid_every": "epoch", "train.checkpoint_every": "epoch", "train.batch_size": 64}
    run = new_run(**settings, **{"train.micro_batch_size": 64, "train.steps": 7}).finish()  # 156 rows
    assert [step for step, _ in run.series("valid_loss")] == run.checkpoints() == [3, 6, 7]
    first = run.records("loss")[0]
    assert first["examples_per_second"] == pytest.approx(64 / first["seconds"], rel=0.1)
