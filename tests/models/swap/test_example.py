"""examples/finetune.py."""

import runpy
import sys
from pathlib import Path

import transformers

from tests.models.swap.models import save_tiny_model


def test_it_trains_on_our_layers_and_saves_a_plain_model(tmp_path, monkeypatch, capsys):
    start = save_tiny_model(tmp_path / "start")
    arguments = ["--model", str(tmp_path / "start"), "--steps", "3", "--output", str(tmp_path / "end")]
    monkeypatch.setattr(sys, "argv", ["finetune.py", *arguments])
    names = runpy.run_path(str(Path(__file__).parents[3] / "examples/finetune.py"))
    assert "fused by bert-engine" in repr(names["model"])
    assert "accuracy on" in capsys.readouterr().out
    end = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "end").bert
    assert (
        0 < (end.encoder.layer[0].output.dense.weight - start.encoder.layer[0].output.dense.weight).abs().max() < 1e-3
    )
