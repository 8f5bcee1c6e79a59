"""The commands that a build runs, for tools that are not this machine's."""

import shlex
from pathlib import Path

import pytest

from bert_engine.native.recipe import ninja_file
from bert_engine.native.target import Target
from tests.native.tools import program, use_nvcc


@pytest.fixture(autouse=True)
def toolkit(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    use_nvcc(monkeypatch, tmp_path, "13.0")


def commands(target):
    lines = ninja_file(target, [Path("a.cpp"), Path("cuda/b.cu")], "a.so").splitlines()
    return {
        line.removeprefix("rule "): shlex.split(lines[number + 1].partition("=")[2])
        for number, line in enumerate(lines)
        if line.startswith("rule ")
    }


def test_the_toolkit_of_an_arm_server_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    for kind in ("include", "lib"):
        (tmp_path / "targets/sbsa-linux" / kind).mkdir(parents=True)
    found = commands(Target((80,)))
    assert str(tmp_path / "targets/sbsa-linux/include") in found["host"]
    assert f"-L{tmp_path}/targets/sbsa-linux/lib" in found["link"]


@pytest.mark.parametrize("launcher", ["ccache", "distcc"])
def test_a_compiler_may_have_a_launcher_and_arguments(tmp_path, monkeypatch, launcher):
    path = str(program(tmp_path / launcher, 'exec "$@"'))
    monkeypatch.setenv("CXX", f"{path} g++ -m64 -Wp,-DA")
    found = commands(Target((80,)))
    assert found["host"][:4] == [path, "g++", "-m64", "-Wp,-DA"]
    start = [str(tmp_path / "bin/nvcc"), "-ccbin", "g++", "-Xcompiler=-m64", r"-Xcompiler=-Wp\,-DA"]
    start = [path, *start] if launcher == "ccache" else start
    assert found["cuda"][: len(start)] == start


def test_an_older_architecture_is_emulated_from_its_own_ptx_in_a_build_of_its_own(monkeypatch):
    usual = Target((120,))
    monkeypatch.setenv("BERT_ENGINE_EMULATE", "sm_89")
    assert Target((120,)).platform != usual.platform
    assert "-gencode=arch=compute_89,code=sm_120" in commands(Target((120,)))["cuda"]
