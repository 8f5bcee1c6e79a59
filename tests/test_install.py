"""The package as a user gets it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_layer_imports_nothing_of_the_training_run():
    program = "import sys, bert_engine; bert_engine.create_layer({'hidden_size': 8, 'heads': 1}); print(*sys.modules)"
    loaded = set(python("-c", program, cwd=ROOT).split())
    assert "torch" in loaded
    assert not loaded & {"tokenizers", "transformers", "matplotlib", "rich", "safetensors"}


def test_the_create_layer_example():
    printed = python(ROOT / "examples" / "create_layer.py")
    assert "gradients: 12" in printed
    assert float(printed.split()[-1]) < 0.1


@pytest.mark.slow
def test_a_wheel_runs_the_quickstart_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("engine", "csrc", "configs"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # the wheel is made from the sdist
    python("-m", "zipfile", "--extract", next(tmp_path.glob("*.whl")), site)
    shutil.rmtree(source)
    assert {path.name for path in site.iterdir() if not path.name.endswith("-info")} == {"bert_engine"}
    shipped = {path.relative_to(site / "bert_engine") for path in site.glob("bert_engine/csrc/**/*.*")}
    assert shipped == {path.relative_to(ROOT) for path in ROOT.glob("csrc/**/*.*")}

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *sys.path[1:]])}}
    assert str(site) in python("-c", "import bert_engine; print(bert_engine.__file__)", **options)
    python("-m", "bert_engine", "pretrain", "quickstart", "train.steps=5", **options)
    assert (tmp_path / "runs/quickstart/model/model.safetensors").is_file()
