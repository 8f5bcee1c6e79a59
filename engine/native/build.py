"""The build cache: one library for each target and source hash, made by one process at a time."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from engine.errors import UserError
from engine.native import toolchain
from engine.native.recipe import ninja_file
from engine.native.target import Target
from engine.resources import shipped

MODULE_NAME = "bert_engine_native"
_LIBRARY = f"{MODULE_NAME}.so"
_MOVE_THE_CACHE = "BERT_ENGINE_CACHE moves the cache"


def cache_folder() -> Path:
    if chosen := os.environ.get("BERT_ENGINE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bert-engine"


def _read_sources() -> dict[Path, bytes]:
    root = shipped("csrc")
    files = sorted(path for path in root.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu"))
    return {path.relative_to(root): path.read_bytes() for path in files}


def _library_path(target: Target, sources: dict[Path, bytes]) -> Path:
    digest = hashlib.sha256(Path(__file__).with_name("recipe.py").read_bytes())
    for name, text in sources.items():
        digest.update(f"{name}\0{len(text)}\0".encode() + text)
    return cache_folder() / target.name / f"{digest.hexdigest()[:16]}.so"


def is_built(target: Target) -> bool:
    return _library_path(target, _read_sources()).is_file()


def check_cache() -> None:
    nearest = next(path for path in (cache_folder(), *cache_folder().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot build in {cache_folder()}: {nearest} is not a writable folder; {_MOVE_THE_CACHE}")


def check_can_build(target: Target) -> None:
    """Raises at once for what would stop a build from starting."""
    if not is_built(target):
        check_cache()
        toolchain.find_ninja()
        ninja_file(target, [], _LIBRARY)


def build(target: Target) -> Path:
    """The library for `target`, compiled now unless the cache holds it."""
    sources = _read_sources()
    library = _library_path(target, sources)
    if library.is_file():
        return library
    recipe = ninja_file(target, sources, _LIBRARY)
    work = library.parent / "work"
    try:
        work.mkdir(parents=True, exist_ok=True)
        with open(library.parent / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel frees it when its holders die
            if not library.is_file():
                _mirror(sources, work / "src")
                (work / "build.ninja").write_text(recipe)
                _run_ninja(work, lock.fileno())
                (work / _LIBRARY).replace(library)
    except OSError as error:
        raise UserError(f"cannot build in {library.parent}: {error}; {_MOVE_THE_CACHE}") from error
    return library


def _mirror(sources: dict[Path, bytes], folder: Path) -> None:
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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    command = [toolchain.find_ninja(), "-k", "5", "-j", os.environ.get("MAX_JOBS") or str(cores)]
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
    log = work.parent / "build.log"
    log.write_text("".join(messages))
    if terminal:
        print("\r\033[K", end="", file=sys.stderr)
    if ninja.returncode:
        errors = [line for line in messages if re.search(r"\berror\b|undefined reference|Killed", line)] or messages
        raise UserError(f"the extension did not build; the whole output is in {log}\n{''.join(errors[:20]).rstrip()}")
    print(f"bert-engine: built in {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
