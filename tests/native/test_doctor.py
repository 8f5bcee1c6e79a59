"""What is said of a machine that lacks something."""

import pytest
import torch

from engine.errors import UserError
from engine.native import extension, toolchain
from engine.native.build import build
from engine.native.doctor import doctor
from engine.native.target import Target


@pytest.fixture
def h100_without_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("BERT_ENGINE_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    found = {"is_available": True, "device_count": 1, "get_device_capability": (9, 0), "get_device_name": "H100"}
    for name, value in found.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(toolchain, "nvcc_version", lambda _: None)


def test_a_sound_machine_passes(capsys):
    assert doctor() == 0
    assert torch.__version__ in capsys.readouterr().out


def test_a_missing_compiler_is_a_problem(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert doctor() == 1
    assert "PROBLEM: CXX names the compiler 'no-such-compiler'" in capsys.readouterr().out


def test_a_cache_that_cannot_be_written_is_a_problem(monkeypatch, capsys):
    monkeypatch.setenv("BERT_ENGINE_CACHE", f"{__file__}/cache")
    assert doctor() == 1
    assert f"{__file__} is not a writable folder" in capsys.readouterr().out


def test_an_unknown_cpu_gemm_is_refused_at_loading(monkeypatch):
    monkeypatch.setenv("BERT_ENGINE_CPU_GEMM", "mkl")
    with pytest.raises(UserError, match="must be own or torch; got mkl"):
        extension.__wrapped__()


def test_a_gpu_without_nvcc_gets_the_command_that_installs_one(h100_without_nvcc, capsys):
    assert doctor() == 1
    assert "pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]==13.0.*'" in capsys.readouterr().out
    with pytest.raises(UserError, match="pip install"):
        build(Target.of_this_machine())


def test_an_nvcc_of_another_cuda_is_named(h100_without_nvcc, monkeypatch):
    monkeypatch.setattr(toolchain, "nvcc_version", lambda _: "11.8")
    with pytest.raises(UserError, match=r"is CUDA 11\.8"):
        toolchain.find_nvcc()


def test_architectures_by_name(h100_without_nvcc):
    assert Target.named(["sm_90a", "8.0", "86", "sm_120"]).architectures == (80, 86, 90, 120)
    for name in ("sm_75", "hopper"):
        with pytest.raises(UserError, match="sm_80 or later"):
            Target.named([name])
