"""Where built libraries are kept: PLATFORM/ARCHITECTURES-TOOLS/SOURCES.so, each part of which decides on reuse."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bert_engine.native import toolchain
from bert_engine.native.target import Target
from bert_engine.support.errors import UserError
from bert_engine.support.machine import cache_folder

MOVE_THE_CACHE = "BERT_ENGINE_CACHE moves the cache"
Sources = Mapping[Path, bytes]


def check_cache() -> None:
    nearest = next(path for path in (cache_folder(), *cache_folder().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot build in {cache_folder()}: {nearest} is not a writable folder; {MOVE_THE_CACHE}")


def library_path(target: Target, sources: Sources) -> Path:
    """Where this machine's tools would put it."""
    return _folder(target) / _file_name(sources)


def find_library(target: Target, sources: Sources) -> Path | None:
    """One that serves `target`, if need be with more architectures than it asks for.

    A machine without tools takes any tools' build.
    """
    found = (cache_folder() / target.platform).glob(f"*/{_file_name(sources)}")
    for library in sorted(found, key=lambda path: (len(path.parent.name), path)):
        theirs = tuple(map(int, re.findall(r"sm(\d+)-", library.parent.name)))
        if set(target.architectures) <= set(theirs):
            try:
                if library.parent == _folder(replace(target, architectures=theirs)):
                    return library
            except UserError:
                return library
    return None


def _folder(target: Target) -> Path:
    tools = [toolchain.compiler_version()]
    if target.architectures:
        tools.append(str(toolchain.nvcc_version(toolchain.find_nvcc(target.architectures))))
    devices = "-".join(f"sm{number}" for number in target.architectures) or "cpu"
    return cache_folder() / target.platform / f"{devices}-{hashlib.sha256(repr(tools).encode()).hexdigest()[:8]}"


def _file_name(sources: Sources) -> str:
    digest = hashlib.sha256(Path(__file__).with_name("recipe.py").read_bytes())
    for name, text in sources.items():
        digest.update(f"{name}\0{len(text)}\0".encode() + text)
    return f"{digest.hexdigest()[:16]}.so"
