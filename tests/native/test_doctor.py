"""What is said of a machine that lacks something."""

import platform
import shutil

import pytest
import torch

from bert_engine.native import extension, recipe, toolchain
from bert_engine.native.build import build
from bert_engine.native.doctor import doctor
from bert_engine.native.target import Target
from bert_engine.native.trial import try_building
from bert_engine.support.errors import UserError
from tests.native.tools import program, use_nvcc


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


@pytest.mark.parametrize(
    ("version", "architecture", "message"), [("12.4", 90, "need 12.6 or later"), ("12.6", 120, "has no sm_120")]
)
def test_an_nvcc_that_would_fail_is_refused(monkeypatch, tmp_path, version, architecture, message):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    use_nvcc(monkeypatch, tmp_path, version, codes="sm_80 sm_90")
    with pytest.raises(UserError, match=f"{message}.* install the CUDA 12.9 toolkit"):
        toolchain.find_nvcc([architecture])


@pytest.mark.parametrize(("version", "slow"), [("12.6", True), ("12.8", True), ("12.9", False)])
def test_an_nvcc_that_makes_slow_hopper_code_is_named(h100_without_nvcc, monkeypatch, tmp_path, capsys, version, slow):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr("bert_engine.native.doctor.try_building", lambda _: None)
    use_nvcc(monkeypatch, tmp_path, version)
    doctor()
    assert (f"SLOW: nvcc {version} serializes" in capsys.readouterr().out) == slow
    assert toolchain.slowness([80]) is None


def test_a_compiler_that_cannot_build_is_a_problem_whatever_its_version(monkeypatch, tmp_path, capsys):
    script = '[ "$1" = --version ] && exec c++ --version; echo "error: a bad header"; exit 1'
    monkeypatch.setenv("CXX", str(program(tmp_path / "compiler", script)))
    assert doctor() == 1
    assert "error: a bad header" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_kernel_compiles_beside_a_c_library_that_declares_rsqrt(monkeypatch, tmp_path):
    """As glibc 2.43 does."""
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits" / "mathcalls.h").write_text(
        "#include_next <bits/mathcalls.h>\n"
        "#if __GLIBC_USE_IEC_60559_FUNCS_EXT_C23\nextern double rsqrt(double) noexcept(true);\n#endif\n"
    )
    script = f'exec c++ -isystem {tmp_path} -D__GLIBC_USE_IEC_60559_FUNCS_EXT_C23=1 "$@"'
    monkeypatch.setenv("CXX", str(program(tmp_path / "g++", script)))
    monkeypatch.setattr(torch.version, "cuda", toolchain.nvcc_version(shutil.which("nvcc")))
    monkeypatch.setattr(recipe, "_link_flags", lambda _: ["-shared"])  # This torch may have no CUDA libraries.
    monkeypatch.setattr("bert_engine.native.trial._HOST", b"")
    try_building(Target((80,)))


def test_the_headers_of_a_toolkit_from_conda_are_found(h100_without_nvcc, monkeypatch, tmp_path):
    use_nvcc(monkeypatch, tmp_path, "13.0")
    (headers := tmp_path / f"targets/{platform.machine()}-linux/include").mkdir(parents=True)
    assert f"-isystem {headers} " in recipe.ninja_file(Target((80,)), [], "library")


def test_architectures_by_name(h100_without_nvcc):
    assert Target.named(["sm_90a", "8.0", "86", "sm_120", "7.5"]).architectures == (75, 80, 86, 90, 120)
    for name in ("sm_70", "hopper"):
        with pytest.raises(UserError, match="sm_75 or later"):
            Target.named([name])
