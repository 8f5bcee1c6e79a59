"""Finds the tools and headers that a build needs. Each failure says how to mend it."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from engine.errors import UserError

CUTLASS_REQUIREMENT = "nvidia-cutlass==4.2.0.0"


def _package_folders(name: str) -> list[Path]:
    """Where a package lies, without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec.submodule_search_locations or [])] if spec else []


def _pip_install(*requirements: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])


def find_compiler() -> list[str]:
    asked = shlex.split(os.environ.get("CXX", ""))
    if asked:
        if not shutil.which(asked[0]):
            raise UserError(f"CXX names the compiler {asked[0]!r}, which was not found; correct or unset CXX")
        return asked
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise UserError("no C++ compiler was found; install one (on Debian or Ubuntu: apt install g++), or set CXX")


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


def nvcc_version(nvcc: Path) -> str | None:
    try:
        printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    match = re.search(r"release (\d+\.\d+)", printed)
    return match[1] if match else None


def find_nvcc() -> Path:
    """An nvcc of torch's major CUDA version."""
    homes = [Path(home) / "bin" for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home]
    on_path = [Path(path).parent for path in [shutil.which("nvcc")] if path]
    unusable = []
    for folder in [*cuda_package_folders("bin"), *homes, *on_path]:
        if version := nvcc_version(folder / "nvcc"):
            if version.startswith(f"{cuda_major()}."):
                return folder / "nvcc"
            unusable.append(f" ({folder / 'nvcc'} is CUDA {version})")
    if cuda_major() < 13:  # the nvcc wheels of CUDA 12 hold only ptxas
        remedy = f"install the CUDA {torch.version.cuda} toolkit and set CUDA_HOME, or a torch built for CUDA 13"
    else:
        toolkit = f"cuda-toolkit[nvcc,nvvm,crt,cccl]=={torch.version.cuda}.*"
        remedy = f"install it with: {_pip_install(toolkit, CUTLASS_REQUIREMENT)}"
    raise UserError(f"the GPU kernels need nvcc {cuda_major()}, and none was found{''.join(unusable[:1])}; {remedy}")


def find_cutlass() -> Path:
    for folder in _package_folders("cutlass_library"):
        if (folder / "source/include/cutlass/cutlass.h").is_file():
            return folder / "source/include"
    raise UserError(
        f"the Hopper kernels need CUTLASS's headers; install them with: {_pip_install(CUTLASS_REQUIREMENT)}"
    )
