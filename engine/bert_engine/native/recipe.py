"""Writes the ninja file that compiles and links the extension."""

import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from bert_engine.native import toolchain
from bert_engine.native.target import HOPPER, Target

LIBC_HEADERS = "cuda/libc"
_NVCC_LAUNCHERS = ("ccache", "sccache")  # Others, such as distcc, do not know nvcc's options.
_VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma", "-mf16c"],
    "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma", "-mf16c"],
}


def _command(words: Iterable[object]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def _system_includes(folders: Iterable[Path]) -> list[str]:
    return [word for folder in folders for word in ("-isystem", str(folder))]


def _launcher() -> list[str]:
    """The one that CXX names, or else ccache where it is installed."""
    return toolchain.CompilerCommand.find().launcher or [path for path in [shutil.which("ccache")] if path]


def _defines(target: Target) -> list[str]:
    wanted = {
        "-DNDEBUG": True,
        "-DWITH_CUDA": bool(target.architectures),
        "-DWITH_SM90": HOPPER in target.architectures,
    }
    return [define for define, on in wanted.items() if on]


def _cuda_folders(target: Target, kind: str) -> list[Path]:
    """NVIDIA's wheels first, since torch has loaded their libraries; then the toolkit that nvcc belongs to."""
    if not target.architectures:
        return []
    of_toolkit = toolchain.toolkit_folders(toolchain.find_nvcc(target.architectures), kind)
    return list(dict.fromkeys([*toolchain.cuda_package_folders(kind), *of_toolkit]))


def _host_rules(target: Target) -> dict[str, list[str]]:
    standard = "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17"
    includes = _system_includes([*toolchain.host_include_folders(), *_cuda_folders(target, "include")])
    _, program, arguments = toolchain.CompilerCommand.find()
    host = [*_launcher(), program, *arguments, standard, "-fPIC", "-fvisibility=hidden", "-Wall", "-Isrc"]
    host += [*_defines(target), *includes, *target.extra_flags]
    vectors = target.vector_instructions
    kernels = ["-O3", "-fno-math-errno", "-fno-trapping-math", *_VECTOR_FLAGS.get(vectors, [])]
    if vectors in _VECTOR_FLAGS:
        kernels += [f"-DCPU_CAPABILITY={vectors}", f"-DCPU_CAPABILITY_{vectors}"]
    # at::parallel_for is OpenMP code in a header. Its runtime is the one that torch has loaded, so none is linked.
    kernels += ["-Xpreprocessor", "-fopenmp"] if sys.platform == "darwin" else ["-fopenmp"]
    return {"host": [*host, "-O2"], "cpu": [*host, *kernels]}


def _cuda_rules(target: Target) -> dict[str, list[str]]:
    if not target.architectures:
        return {}
    _, program, arguments = toolchain.CompilerCommand.find()
    launcher = [word for word in _launcher() if Path(word).name in _NVCC_LAUNCHERS]
    nvcc = [*launcher, str(toolchain.find_nvcc(target.architectures)), "-ccbin", program]
    nvcc += ["-Xcompiler=" + argument.replace(",", r"\,") for argument in arguments]  # nvcc splits at commas
    nvcc += ["-std=c++17", "-O3", f"-Isrc/{LIBC_HEADERS}"]
    nvcc += ["--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Isrc", *_defines(target)]
    codes = [f"-gencode=arch=compute_{target.emulated or n},code=sm_{n}" for n in target.architectures]
    rules = {"cuda": [*nvcc, *codes]}
    if HOPPER in target.architectures:
        rules["sm90"] = [*nvcc, "-gencode=arch=compute_90a,code=sm_90a", f"-I{toolchain.find_cutlass()}"]
    return rules


def _link_flags(target: Target) -> list[str]:
    folders = [toolchain.torch_folder() / "lib", *_cuda_folders(target, "lib")]
    flags = ["-shared", *(f"-L{folder}" for folder in folders), "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
    if target.architectures:
        major = toolchain.cuda_major()
        flags += ["-lc10_cuda", "-ltorch_cuda", f"-l:libcublasLt.so.{major}", f"-l:libcudart.so.{major}"]
    if sys.platform == "darwin":
        flags += ["-undefined", "dynamic_lookup"]
    return [*flags, *target.extra_flags]


def _rule_of(source: Path) -> str:
    if source.suffix == ".cu":
        return "sm90" if "sm90" in source.parts else "cuda"
    return "cpu" if source.parts[0] == "cpu" else "host"


def ninja_file(target: Target, sources: Iterable[Path], library: str) -> str:
    """`sources` are relative to the folder `src`, beside the ninja file."""
    rules = {**_cuda_rules(target), **_host_rules(target)}
    lines = []
    for name, words in rules.items():
        command = f"{_command(words)} -MD -MF $out.d -c $in -o $out"
        lines += [f"rule {name}", f"  command = {command}", "  depfile = $out.d", "  deps = gcc", "  description = $in"]
    link = f"{_command(toolchain.find_compiler())} $in {_command(_link_flags(target))} -o $out"
    lines += ["rule link", f"  command = {link}", "  description = linking"]

    units = [source for source in sources if source.suffix in (".cpp", ".cu") and _rule_of(source) in rules]
    units = [unit for unit in units if target.architectures or unit.parts[0] != "cuda"]
    units.sort(key=lambda unit: (_rule_of(unit) != "sm90", unit.name != "bindings.cpp"))  # the slowest start first
    lines += [f"build obj/{unit}.o: {_rule_of(unit)} src/{unit}" for unit in units]
    lines.append(f"build {library}: link {' '.join(f'obj/{unit}.o' for unit in units)}")
    return "\n".join(lines) + "\n"
