"""What earlier releases pickled whole. Release 2 named its package `engine`, or `bert_engine` beside an engine.py."""

import copy
import io
import sys
import types
from pathlib import Path

import pytest
import torch

import bert_engine
from bert_engine.migrations import load_pickle

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def their_engine(monkeypatch):
    """A user's own engine.py."""
    module = types.ModuleType("engine")
    module.Settings = type("Settings", (), {"__module__": "engine"})
    monkeypatch.setitem(sys.modules, "engine", module)
    return module


def run(module, inputs):
    torch.manual_seed(1)
    output = module(*inputs)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("file", sorted(str(file.relative_to(STORED)) for file in STORED.glob("*/pickles/*.pt")))
def test_modules_give_their_output_with_their_dropout_and_train(file):
    stored = load_pickle(STORED / file)
    assert stored.pop("activation") is bert_engine.Activation.GeLU
    assert bert_engine.unpack(torch.ones(10, 8), stored.pop("packing")).shape == (2, 5, 8)
    for name, case in stored.items():
        for module in (copy.deepcopy(case["module"]), case["module"]):
            output = run(module, case["inputs"])
            torch.testing.assert_close(output, case["output"], msg=lambda text, name=name: f"{name}: {text}")
        output.square().sum().backward()
        assert all(one.grad is not None for key, one in module.named_parameters() if "contact" not in key), name
        if name.startswith("swapped"):
            swapped = run(module.eval(), case["inputs"])
            bert_engine.restore_layers(module)
            torch.testing.assert_close(run(module, case["inputs"])[0], swapped[0], atol=1e-4, rtol=1e-4)


def test_layers_of_release_1_open_beside_their_engine():
    stored = load_pickle(STORED / "release-1/layers.pt")
    torch.testing.assert_close(run(stored["stack"], [stored["x"]]), stored["output"])


def test_a_class_from_their_engine_stays_theirs(their_engine):
    file = io.BytesIO()
    torch.save(their_engine.Settings(), file)
    file.seek(0)
    assert type(load_pickle(file)) is their_engine.Settings
