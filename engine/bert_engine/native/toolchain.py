"""Finds the tools and headers that a build needs. Each failure says how to mend it."""

import importlib.util
import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from bert_engine.native.target import HOPPER
from bert_engine.support.errors import UserError
from bert_engine.support.machine import find_compiler

CUTLASS_REQUIREMENT = "nvidia-cutlass==4.2.0.0"
OLDEST_NVCC = "12.6"
FAST_NVCC = "12.9"  # Earlier ones wait for each wgmma before they issue the next.


def _package_folders(name: str) -> list[Path]:
    """Where a package lies, without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec.submodule_search_locations or [])] if spec else []


def _pip_install(*requirements: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])


class CompilerCommand(NamedTuple):
    """The parts of a `CXX` such as `ccache g++ -m64`, which nvcc takes one by one."""

    launcher: list[str]
    program: str
    arguments: list[str]

    @classmethod
    def find(cls) -> "CompilerCommand":
        words = find_compiler()
        *launcher, program = itertools.takewhile(lambda word: not word.startswith("-"), words)
        return cls(launcher, program, words[len(launcher) + 1 :])


def find_python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise UserError(f"Python.h is not in {folder}; install it (on Debian or Ubuntu: apt install {package})")
    return folder


def find_ninja() -> str:
    if importlib.util.find_spec("ninja"):
        import ninja

        if path := shutil.which("ninja", path=ninja.BIN_DIR):
            return path
    if path := shutil.which("ninja"):
        return path
    raise UserError(f"ninja was not found; install it with: {_pip_install('ninja')}")


def torch_folder() -> Path:
    return Path(torch.__file__).parent


def host_include_folders() -> list[Path]:
    """torch's come first: where it bundles pybind11, its tensors only convert with that copy."""
    headers = torch_folder() / "include"
    pybind11 = [folder / "include" for folder in _package_folders("pybind11")]
    return [headers, headers / "torch/csrc/api/include", *pybind11, find_python_headers()]


def cuda_major() -> int:
    return int(str(torch.version.cuda).split(".")[0])


def cuda_package_folders(kind: str) -> list[Path]:
    """The `bin`, `include` or `lib` folders of NVIDIA's wheels: one for all in CUDA 13, one a library in CUDA 12."""
    names = (f"cu{cuda_major()}", "cuda_runtime", "cuda_nvcc", "cublas", "cusparse", "cusolver")
    folders = (root / name / kind for root in _package_folders("nvidia") for name in names)
    return [folder for folder in folders if folder.is_dir()]


def toolkit_folders(nvcc: Path, kind: str) -> list[Path]:
    """The `include` or `lib` folders of the toolkit that `nvcc` belongs to, unless that is the system's own."""
    home, machine = nvcc.resolve().parents[1], platform.machine()
    targets = ["sbsa", machine] if machine == "aarch64" else [machine]  # NVIDIA's name for ARM servers
    layouts = [home / kind, home / f"{kind}64", *(home / "targets" / f"{name}-linux" / kind for name in targets)]
    return [folder for folder in layouts if folder.is_dir() and home != Path("/usr")]


def _printed(*command: str | Path) -> str:
    try:
        english = {**os.environ, "LC_ALL": "C"}
        return subprocess.run(command, capture_output=True, text=True, check=True, env=english).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def compiler_version() -> str:
    """Without the name that it was called by, since c++ and g++ are one compiler."""
    compiler = find_compiler()
    if not (printed := _printed(*compiler, "--version")):
        raise UserError(f"the compiler {shlex.join(compiler)} does not run; mend it, or set CXX to another")
    return printed.partition("\n")[0].partition(" ")[2]


def nvcc_version(nvcc: Path) -> str | None:
    match = re.search(r"release (\d+\.\d+)", _printed(nvcc, "--version"))
    return match[1] if match else None


def _numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, str(version).split(".")))


def _unfitness(nvcc: Path, version: str, architectures: Sequence[int]) -> str | None:
    if _numbers(version)[0] != cuda_major():
        return f"is CUDA {version}"
    if _numbers(version) < _numbers(OLDEST_NVCC):
        return f"is CUDA {version}, and the kernels need {OLDEST_NVCC} or later"
    known = _printed(nvcc, "--list-gpu-code").split()
    lacking = [name for number in architectures if (name := f"sm_{number}") not in known]
    return f"is CUDA {version}, which has no {lacking[0]}" if lacking else None


def _is_slow(nvcc: Path, architectures: Sequence[int]) -> bool:
    return HOPPER in architectures and _numbers(nvcc_version(nvcc)) < _numbers(FAST_NVCC)


def slowness(architectures: Sequence[int]) -> str | None:
    if not architectures or not _is_slow(nvcc := find_nvcc(architectures), architectures):
        return None
    return (
        f"nvcc {nvcc_version(nvcc)} serializes the matrix instructions of the Hopper kernels, which makes them slow; "
        f"set CUDA_HOME to a CUDA {FAST_NVCC} toolkit, or install a torch built for CUDA 13"
    )


def find_nvcc(architectures: Sequence[int] = ()) -> Path:
    """An nvcc of torch's major CUDA version that compiles for these GPUs; if there is a choice, to fast code."""
    homes = [Path(home) / "bin" for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home]
    on_path = [Path(path).parent for path in [shutil.which("nvcc")] if path]
    slow, unusable = [], []
    for nvcc in (folder / "nvcc" for folder in [*cuda_package_folders("bin"), *homes, *on_path]):
        if not (version := nvcc_version(nvcc)):
            continue
        if reason := _unfitness(nvcc, version, architectures):
            unusable.append(f" ({nvcc} {reason})")
        elif _is_slow(nvcc, architectures):
            slow.append(nvcc)
        else:
            return nvcc
    if slow:
        return slow[0]
    if cuda_major() < 13:  # the nvcc wheels of CUDA 12 hold only ptxas
        remedy = f"install the CUDA {FAST_NVCC} toolkit and set CUDA_HOME, or a torch built for CUDA 13"
    else:
        toolkit = f"cuda-toolkit[nvcc,nvvm,crt,cccl]=={torch.version.cuda}.*"
        remedy = f"install it with: {_pip_install(toolkit, CUTLASS_REQUIREMENT)}"
    raise UserError(
        f"the GPU kernels need nvcc {cuda_major()}, and none that fits was found{''.join(unusable[:1])}; {remedy}"
    )


def find_cutlass() -> Path:
    for folder in _package_folders("cutlass_library"):
        if (folder / "source/include/cutlass/cutlass.h").is_file():
            return folder / "source/include"
    raise UserError(
        f"the Hopper kernels need CUTLASS's headers; install them with: {_pip_install(CUTLASS_REQUIREMENT)}"
    )
