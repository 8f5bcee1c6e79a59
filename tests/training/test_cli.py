"""The command line, the shipped configs and the example."""

import ctypes
import json
import re
import runpy
import subprocess
import sys
import threading
from unittest import mock

import pytest

from bert_engine.cli import main
from bert_engine.support.resources import shipped
from bert_engine.tasks import load_config
from tests.training.runs import ROOT

WITHOUT_TORCH = """
import sys
from bert_engine.cli import main
code = main(["pretrain", "quickstart", "train.setps=1"])
sys.exit(2 if "torch" in sys.modules else code)
"""


def test_a_bad_config_gets_one_line_before_torch_is_imported():
    result = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == "bert-engine: quickstart: unknown key train.setps; did you mean train.steps?\n"


@pytest.mark.parametrize(("name", "calls"), [("cpu", []), ("auto", [mock.call.cuInit(0)])])
def test_the_driver_is_started_unless_the_run_is_for_the_cpu_and_no_gpu_is_taken_early(monkeypatch, name, calls):
    monkeypatch.setattr("bert_engine.training.run.run", lambda config: None)
    monkeypatch.setattr(ctypes, "CDLL", mock.Mock(return_value=(driver := mock.Mock())))
    before = set(threading.enumerate())
    assert main(["pretrain", "quickstart", f"engine.device={name}"]) == 0
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert driver.mock_calls == calls


def test_help_names_every_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    commands = re.findall(r"^    ([a-z-]+)", capsys.readouterr().out, re.M)
    assert commands == [
        "pretrain",
        "finetune",
        "prepare",
        "sweep",
        "evaluate",
        "predict",
        "mine",
        "export",
        "fill-mask",
        "build",
        "doctor",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.train": "missing.txt"}, "missing.txt"),
        ({"data.tokenizer": "missing/vocab.txt"}, "missing/vocab.txt"),
        ({"train.cuda_graph": True}, "train.cuda_graph"),
        ({"engine.device": "cuda:99"}, "cuda:99"),
        ({"output": __file__}, "output must be a folder"),
        ({"output": f"{__file__}/run"}, "cannot write"),
    ],
)
def test_a_run_that_cannot_start_names_the_cause(new_run, capsys, settings, message):
    run = new_run()
    error = run.refusal(capsys, **settings)
    assert message in error and error.count("\n") == 1
    assert not run.output.exists()


def test_a_missing_compiler_is_named_before_tokenizing(new_run, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("BERT_ENGINE_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = new_run()
    assert "no-such-compiler" in run.refusal(capsys)
    assert not run.output.exists()


def test_prepare_ends_with_its_counts_and_the_run_reuses_its_store(new_run, corpus, capsys):
    run = new_run()
    assert main(run.arguments("prepare")) == 0
    counts = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert counts == {"documents": 120, "tokens": len((corpus / "train.txt").read_text().split())}
    run.finish()
    assert "Tokenizing" not in capsys.readouterr().out


def test_build_prints_the_library_and_refuses_an_unknown_architecture(capsys):
    assert main(["build"]) == 0
    assert capsys.readouterr().out.endswith(".so\n")
    assert main(["build", "--arch", "sm_61"]) == 1
    assert "sm_75 or later" in capsys.readouterr().err


@pytest.mark.parametrize("name", [path.stem for path in shipped("configs").glob("*.yaml")])
def test_every_shipped_config_needs_only_its_text(name):
    assert load_config(name, ["data.train=corpus"]).output.name == name


def test_the_two_phases_of_the_large_batch_recipe_follow_each_other(new_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {"train.steps": 2, "train.batch_size": 2, "engine.device": "cpu"}
    first, second = new_run("runs/bert-large-phase1", **small), new_run("runs/bert-large-phase2", **small)
    first.config, second.config = first.output.name, second.output.name
    first.finish(**{"model.hidden_size": 16, "model.num_hidden_layers": 1})
    assert second.finish(**{"data.tokenizer": None}).weights().keys() == first.weights().keys()
    assert len(list(tmp_path.glob("runs/bert-large-cache/tokens-*/sources.json"))) == 1


@pytest.mark.slow
def test_the_example_trains_on_the_quickstart_and_ends_in_transformers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pretrain.py", f"output={tmp_path}", "train.steps=10"])
    runpy.run_path(str(ROOT / "examples/pretrain.py"), run_name="__main__")
    shown = capsys.readouterr().out
    assert "guessed" in shown
    assert re.search(r"%  an exception is.+ if the key is missing", shown.splitlines()[-1])
