"""`bert-engine doctor`: what was found, which kernels will run, and how to mend what is missing."""

import os
import platform
import shlex
import shutil
from collections.abc import Callable, Iterator

import torch

from bert_engine.native import toolchain
from bert_engine.native.build import find_built
from bert_engine.native.cache import cache_folder, check_cache
from bert_engine.native.target import FIRST_WITH_BF16, HOPPER, OLDEST_ARCHITECTURE, Target, architecture_of
from bert_engine.native.trial import try_building
from bert_engine.support.errors import UserError


def _nvcc(target: Target) -> str:
    nvcc, warning = toolchain.find_nvcc(target.architectures), toolchain.slowness(target.architectures)
    return f"{nvcc} (CUDA {toolchain.nvcc_version(nvcc)})" + (f"; SLOW: {warning}" if warning else "")


def _trial(target: Target) -> str:
    try_building(target)
    return f"a small {'kernel' if target.architectures else 'library'} compiles and links"


def _gpu(index: int) -> str:
    architecture = architecture_of(index)
    name = f"{torch.cuda.get_device_name(index)}, sm_{architecture}"
    if architecture < OLDEST_ARCHITECTURE:
        raise UserError(f"{name} is too old: the CUDA kernels need sm_{OLDEST_ARCHITECTURE}; set engine.device=cpu")
    if architecture < FIRST_WITH_BF16:
        return f"{name}: the CUDA kernels, with cuBLASLt; it is fast in fp16 only, which `precision: auto` picks"
    if architecture != HOPPER:
        return f"{name}: the CUDA kernels, with cuBLASLt"
    if os.environ.get("BERT_ENGINE_HOPPER") == "0":
        return f"{name}: the CUDA kernels; BERT_ENGINE_HOPPER=0 has turned the Hopper ones off"
    return f"{name}: the CUDA kernels, with the Hopper attention and GEMM"


def _no_gpu() -> str:
    if not torch.version.cuda and shutil.which("nvidia-smi"):
        raise UserError("there is an NVIDIA driver, but this torch is a CPU build; install a CUDA build of torch")
    return "none that torch can see, so the CPU kernels will run"


def _extension(target: Target) -> str:
    if library := find_built(target):
        return f"built in {library.parent}"
    check_cache()
    return f"builds on first use, or with `bert-engine build`, in {cache_folder() / target.platform}"


def _checks(target: Target) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "python", platform.python_version
    yield (
        "torch",
        lambda: f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU build"),
    )
    yield "compiler", lambda: f"{shlex.join(toolchain.find_compiler())} {toolchain.compiler_version()}"
    yield "Python.h", toolchain.find_python_headers
    yield "ninja", toolchain.find_ninja
    yield "CPU", lambda: f"{torch.get_num_threads()} threads, {target.vector_instructions} kernels"
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        yield "GPU", _no_gpu
    for index in range(gpus):
        yield f"GPU {index}", lambda index=index: _gpu(index)  # type: ignore[misc]
    if target.architectures:
        yield "nvcc", lambda: _nvcc(target)
    if HOPPER in target.architectures:
        yield "CUTLASS", toolchain.find_cutlass
    yield "trial", lambda: _trial(target)
    yield "extension", lambda: _extension(target)


def doctor() -> int:
    """Prints the findings, and returns the exit code."""
    problems: set[str] = set()
    for name, check in _checks(Target.of_this_machine()):
        try:
            finding = str(check())
        except UserError as error:
            finding = "not possible, for the problem above" if str(error) in problems else f"PROBLEM: {error}"
            problems.add(str(error))
        print(f"{name:<10} {finding}")
    return 1 if problems else 0
