"""Finds what this machine offers, without importing torch: its cores, CUDA driver, compiler and cache folder."""

import ctypes
import os
import shlex
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from bert_engine.support.errors import UserError


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_cuda_driver() -> None:
    """Returns at once, and takes no GPU. A failure is not reported, since torch meets it again if it matters."""

    def start() -> None:
        with suppress(OSError):
            ctypes.CDLL("libcuda.so.1").cuInit(0)

    threading.Thread(target=start).start()


def cache_folder() -> Path:
    if chosen := os.environ.get("BERT_ENGINE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bert-engine"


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
