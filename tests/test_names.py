"""`bert_engine` is an ordinary package, whatever files of their own users have."""

import os
import subprocess
import sys

import pytest

from tests.training.runs import ROOT, Run, write_corpus

SCRIPT = """
import pickle
import sys

import bert_engine
import engine
import torch
from bert_engine.compat.deepspeed import DeepSpeedTransformerLayer

layer = bert_engine.TransformerLayer(bert_engine.TransformerConfig(hidden_size=8, heads=2))
assert type(pickle.loads(pickle.dumps(layer))) is bert_engine.TransformerLayer
torch.compile(layer, backend="eager", fullgraph=True)(torch.randn(1, 3, 8)).sum().backward()
result = bert_engine.train(sys.argv[1], dict(setting.split("=") for setting in sys.argv[2:]))
assert engine.OWNER == "the user" and not [name for name in sys.modules if name.startswith("engine.")]
"""


@pytest.fixture
def beside_their_engine(tmp_path):
    (tmp_path / "engine.py").write_text('OWNER = "the user"\n')

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(ROOT / "engine"), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return python


def test_importing_the_package_leaves_the_import_system_alone(beside_their_engine):
    program = "import builtins, sys; then = builtins.__import__, list(sys.meta_path); import bert_engine.cli"
    beside_their_engine("-c", f"{program}; assert then == (builtins.__import__, sys.meta_path)")


def test_the_commands_run_with_or_without_their_file(beside_their_engine, tmp_path):
    assert "pretrain" in beside_their_engine("-m", "bert_engine", "--help")
    assert "Layer" in beside_their_engine("-c", "import engine, bert_engine; print(dir(bert_engine))")
    (tmp_path / "engine.py").unlink()
    assert "pretrain" in beside_their_engine("-m", "bert_engine", "--help")


@pytest.mark.slow
def test_a_script_beside_their_file_trains(beside_their_engine, tmp_path):
    run = Run(write_corpus(tmp_path), tmp_path / "run", {"train.steps": 2})
    (tmp_path / "train.py").write_text(SCRIPT)
    beside_their_engine("train.py", *run.arguments()[1:])
    assert len(run.values("loss")) == 2 and run.weights()


@pytest.mark.slow
def test_torchrun_trains_beside_their_file(beside_their_engine, tmp_path):
    run = Run(write_corpus(tmp_path), tmp_path / "run", {"train.steps": 2, "train.micro_batch_size": 4})
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    beside_their_engine(*torchrun, "-m", "bert_engine", *run.arguments())
    assert len(run.values("loss")) == 2 and run.weights()
