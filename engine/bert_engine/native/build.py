"""Builds the library for a target, one process at a time, unless the cache holds one."""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from bert_engine.native import toolchain
from bert_engine.native.cache import MOVE_THE_CACHE, Sources, check_cache, find_library, library_path
from bert_engine.native.recipe import ninja_file
from bert_engine.native.target import Target
from bert_engine.support.errors import UserError
from bert_engine.support.machine import usable_cores
from bert_engine.support.resources import shipped

MODULE_NAME = "bert_engine_native"
_LIBRARY = f"{MODULE_NAME}.so"
_QUOTED_LINES = 20


def read_sources() -> dict[Path, bytes]:
    root = shipped("csrc")
    files = sorted(path for path in root.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu"))
    files = [path for path in files if path.parent != root / "tokenizer"]  # It is a library of its own.
    return {path.relative_to(root): path.read_bytes() for path in files}


def find_built(target: Target) -> Path | None:
    return find_library(target, read_sources())


def check_can_build(target: Target) -> None:
    """Raises at once for what would stop a build from starting."""
    if not find_built(target):
        check_cache()
        toolchain.find_ninja()
        ninja_file(target, [], _LIBRARY)


def build(target: Target) -> Path:
    """The library for `target`, compiled now unless the cache holds it."""
    sources = read_sources()
    if library := find_library(target, sources):
        return library
    recipe, library = ninja_file(target, sources, _LIBRARY), library_path(target, sources)
    work = library.parent / f"work-{platform.node()}"  # On some shared file systems a lock holds on one machine only.
    try:
        work.mkdir(parents=True, exist_ok=True)
        with open(library.parent / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel frees it when its holders die
            if not library.is_file():
                if warning := toolchain.slowness(target.architectures):
                    print(f"bert-engine: {warning}", file=sys.stderr)
                mirror(sources, work / "src")
                (work / "build.ninja").write_text(recipe)
                _run_ninja(work, lock.fileno())
                if not library.is_file():  # Another machine may be running its own by now.
                    (work / _LIBRARY).replace(library)
    except OSError as error:
        raise UserError(f"cannot build in {library.parent}: {error}; {MOVE_THE_CACHE}") from error
    return library


def errors_in(output: list[str]) -> str:
    errors = [line for line in output if re.search(r"\berror\b|undefined reference|cannot find|fatal|Killed", line)]
    return "".join((errors or output)[:_QUOTED_LINES]).rstrip()


def mirror(sources: Sources, folder: Path) -> None:
    """Copies what differs, so that ninja rebuilds by content and not by the dates that an installer left."""
    for stale in [path for path in folder.rglob("*") if path.is_file() and path.relative_to(folder) not in sources]:
        stale.unlink()
    for name, text in sources.items():
        copy = folder / name
        if not copy.is_file() or copy.read_bytes() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(text)


def _run_ninja(work: Path, lock: int) -> None:
    """ninja inherits the lock, so a build that outlives a killed Python still keeps others out of its folder."""
    command = [toolchain.find_ninja(), "-k", "5", "-j", os.environ.get("MAX_JOBS") or str(usable_cores())]
    environment = {**os.environ, "NINJA_STATUS": "[%f/%t] "}
    started, messages, terminal = time.monotonic(), [], sys.stderr.isatty()
    print(f"bert-engine: building the extension, once, in {work.parent}", file=sys.stderr, flush=True)
    with subprocess.Popen(
        command, cwd=work, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, pass_fds=[lock]
    ) as ninja:
        for line in ninja.stdout or ():
            if not re.match(r"\[\d+/\d+\] ", line):
                messages.append(line)
            elif terminal:
                width = shutil.get_terminal_size().columns - 1
                print(f"\r\033[K{line.rstrip()[:width]}", end="", file=sys.stderr, flush=True)
    log = work / "build.log"
    log.write_text("".join(messages))
    if terminal:
        print("\r\033[K", end="", file=sys.stderr)
    if ninja.returncode:
        raise UserError(f"the extension did not build; the whole output is in {log}\n{errors_in(messages)}")
    print(f"bert-engine: built in {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
