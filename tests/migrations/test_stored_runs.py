"""Each release stopped its runs at step 3 of 6, and then finished copies of them. stored/make.py does that."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import bert_engine
from bert_engine.cli import main
from tests.training.conftest import _no_plot  # noqa: F401

STORED = Path(__file__).parents[1] / "stored"
EXPECTED = {
    (file.parents[1].name, name): losses
    for file in sorted(STORED.glob("release-*/stopped/expected.json"))
    for name, losses in json.loads(file.read_text()).items()
}
FINE_TUNED = [run for run in EXPECTED if run[1] != "masked_lm"]
TO_PREDICT = {
    "pairs": ["data/new.csv", "data.pair_column=second"],
    "rerank": ["data/new.jsonl", "data.text_column=question", "data.pair_column=context"],
    "answer": ["data/new.jsonl"],
}


@pytest.fixture
def copied(tmp_path, monkeypatch, release):
    monkeypatch.chdir(shutil.copytree(STORED / release / "stopped", tmp_path / "copy"))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_holds(found, expected):
    """A result may have gained keys."""
    if isinstance(expected, dict):
        for key in expected:
            assert_holds(found[key], expected[key])
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_holds(one, other)
    else:
        assert found == (expected if isinstance(expected, str) else pytest.approx(expected, abs=1e-5, rel=1e-5))


@pytest.mark.parametrize("cache", ["kept", "lost"])
@pytest.mark.parametrize(("release", "name"), EXPECTED)
def test_a_stopped_run_goes_on_to_the_same_losses(copied, capsys, release, name, cache):
    if cache == "lost":
        shutil.rmtree(f"{name}/cache")
        shutil.rmtree("source")
    command = ["pretrain" if name == "masked_lm" else "finetune", f"{name}.yaml"]
    assert main(command) == 0
    said, records = capsys.readouterr().out, read_lines(f"{name}/metrics.jsonl")
    assert "Resuming from step 3" in said and (cache == "lost" or "Tokenizing" not in said)
    expected = EXPECTED[release, name]
    assert_holds({key: [one[key] for one in records if key in one] for key in expected}, expected)
    assert Path(name, "model/model.safetensors").is_file()
    assert main([*command, "train.steps=7"]) == 0  # A checkpoint of today keeps the rules that the run began with.


@pytest.mark.parametrize(("release", "name"), FINE_TUNED)
def test_a_model_predicts_what_it_did(copied, name):
    inputs = TO_PREDICT.get(name, ["data/new.csv"])
    assert main(["predict", f"models/{name}", *inputs, "--output", "out.jsonl", "engine.device=cpu"]) == 0
    assert_holds(read_lines("out.jsonl"), read_lines(f"models/{name}.jsonl"))


@pytest.mark.parametrize(("release", "name"), EXPECTED)
def test_a_stopped_run_can_be_exported(copied, name):
    assert main(["export", name, "--step", "3", "--output", "exported"]) == 0
    assert Path("exported/model.safetensors").stat().st_size > 0


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "muon"])
@pytest.mark.parametrize("release", sorted({release for release, _ in EXPECTED}))
def test_an_engine_goes_on_from_the_middle_of_a_step(release, optimizer):
    expected = json.loads((STORED / release / "checkpoints/expected.json").read_text())[optimizer]
    trainer, losses = bert_engine.initialize(bert_engine.create_layer(expected["layer"]), expected["config"]), []
    assert trainer.load_checkpoint(STORED / release / "checkpoints" / optimizer) == {"epoch": 1}
    for number in range(5, 12):
        x = torch.arange(48.0).add(number).sin().view(2, 3, 8)
        trainer.backward(loss := (trainer(x) - x.flip(2)).square().mean())
        trainer.step()
        losses.append(loss.item())
    assert_holds(losses, expected["losses"])
