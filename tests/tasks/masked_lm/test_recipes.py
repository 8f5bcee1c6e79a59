"""Muon, the wsd schedule, and the keys that make a run learn sooner."""

import re

import pytest

from tests.training.runs import assert_same_run, stop

WSD = {"engine.optimizer.name": "muon", "engine.schedule": "{name: wsd, warmup_steps: 2, decay_ratio: 0.5}"}
WSD |= {"train.steps": 10, "train.keep_checkpoints": 1, "train.valid_every": 4}


def test_a_muon_and_wsd_run_goes_on_exactly_after_a_stop_in_its_decay(new_run, monkeypatch, device):
    settings = WSD | {"engine.device": device.type}
    run = stop(new_run(**settings), monkeypatch, micro_batch=8)
    assert run.checkpoints() == [5, 8 if device.type == "cuda" else 7]  # A graph holds the update too.
    assert_same_run(run.finish(), new_run("unbroken", **settings).finish())


def test_more_steps_go_on_from_before_the_decay_and_give_the_longer_run(new_run, monkeypatch, capsys):
    run = new_run(**WSD).finish()
    assert run.checkpoints() == [5, 10]
    run.settings["train.steps"] = 16
    assert stop(run, monkeypatch, micro_batch=3).checkpoints() == [7]
    assert "goes back from step 10 to step 5" in capsys.readouterr().out
    assert run.finish().checkpoints() == [8, 16]
    assert_same_run(run, new_run("long", **WSD | {"train.steps": 16}).finish())


def test_a_decoder_bias_from_frequencies_starts_at_their_loss(new_run, capsys):
    settings = {"task.decoder_bias": "frequencies", "engine.optimizer.lr": 0, "data.valid_mask_ratio": 1}
    run = new_run(**settings).finish(**{"train.steps": 1, "model.initializer_range": 1e-4})
    by_frequency = float(re.search(r"frequency alone .* ([\d.]+)", capsys.readouterr().out)[1])
    assert run.values("valid_loss") == [pytest.approx(by_frequency, abs=0.01)]
