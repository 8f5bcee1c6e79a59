"""Stand-ins for compilers."""

from pathlib import Path

from bert_engine.native import toolchain

_REAL_VERSION = toolchain.nvcc_version


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def use_nvcc(monkeypatch, home, version, codes="sm_80 sm_89 sm_90 sm_120"):
    """Makes it the only one that is found."""
    nvcc = program(home / "bin" / "nvcc", f'[ "$1" = --version ] && echo release {version}, || echo {codes}')
    monkeypatch.setenv("CUDA_HOME", str(home))
    monkeypatch.setattr(toolchain, "nvcc_version", lambda path: _REAL_VERSION(path) if Path(path) == nvcc else None)
