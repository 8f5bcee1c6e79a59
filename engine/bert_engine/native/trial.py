"""Compiles and links a few lines by the extension's own recipe, which shows what version numbers cannot."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from bert_engine.native import toolchain
from bert_engine.native.build import errors_in, mirror, read_sources
from bert_engine.native.recipe import LIBC_HEADERS, ninja_file
from bert_engine.native.target import Target
from bert_engine.support.errors import UserError

_HOST = b"""
#include <Python.h>
#include <c10/macros/Macros.h>
#include <string>
#ifdef WITH_CUDA
#include <cublasLt.h>
#endif
std::string trial() { return PY_VERSION; }
"""
_KERNEL = b"""
#include <cuda_bf16.h>
#include <cmath>
#include <stdexcept>
__global__ void scale(__nv_bfloat16* x) { x[threadIdx.x] = rsqrtf(x[threadIdx.x]); }
void launch(__nv_bfloat16* x) { scale<<<1, 32>>>(x); }
"""
_HOPPER = b"""
#include <cutlass/version.h>
__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
"""


def try_building(target: Target) -> None:
    sources = {path: text for path, text in read_sources().items() if path.is_relative_to(LIBC_HEADERS)}
    sources |= {Path("trial.cpp"): _HOST, Path("cuda/trial.cu"): _KERNEL, Path("cuda/sm90/trial.cu"): _HOPPER}
    with TemporaryDirectory() as folder:
        mirror(sources, Path(folder, "src"))
        Path(folder, "build.ninja").write_text(ninja_file(target, sources, "trial.so"))
        done = subprocess.run([toolchain.find_ninja()], cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UserError(
            "these tools cannot build even a few lines; set CXX to another compiler"
            f"{', or CUDA_HOME to another toolkit' if target.architectures else ''}\n"
            + errors_in((done.stdout + done.stderr).splitlines(keepends=True))
        )
