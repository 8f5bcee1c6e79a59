"""Builds csrc/tokenizer/ on first use, and loads it. It is apart from the extension, so that it needs no torch."""

import ctypes
import functools
import hashlib
import platform
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bert_engine.support.atomic import replacing
from bert_engine.support.errors import UserError
from bert_engine.support.machine import cache_folder, find_compiler
from bert_engine.support.resources import shipped

_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread"]


class Strings(ctypes.Structure):
    """Byte strings end to end, as the library takes them."""

    _fields_ = (("bytes", ctypes.c_char_p), ("offsets", ctypes.c_void_p), ("count", ctypes.c_int64))

    def __init__(self, strings: Sequence[bytes]) -> None:
        self._offsets = np.array([0, *map(len, strings)], np.int64).cumsum()
        self.size = int(self._offsets[-1])
        super().__init__(b"".join(strings), self._offsets.ctypes.data, len(strings))


def build_library() -> Path:
    """Returns the library's file, which is compiled now unless the cache holds it."""
    sources = shipped("csrc") / "tokenizer"
    contents = [path.read_bytes() for path in sorted(sources.iterdir()) if path.suffix in (".h", ".cpp")]
    key = hashlib.sha256(repr([contents, _FLAGS, sys.platform, platform.machine(), platform.libc_ver()]).encode())
    library = cache_folder() / "tokenizers" / f"{key.hexdigest()[:16]}.so"
    if not library.is_file():
        command = [*find_compiler(), *_FLAGS, f"-I{sources.parent}", str(sources / "library.cpp"), "-o"]
        with replacing(library) as draft:
            done = subprocess.run([*command, draft], capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise UserError(f"the fast tokenizer did not build: {done.stderr.strip():.500}")
    return library


@functools.cache
def load_library() -> Any:
    """Returns None on a machine that cannot build it, where the `tokenizers` library gives the same ids."""
    try:
        library = ctypes.CDLL(str(build_library()))  # Its calls release the GIL.
    except (UserError, OSError) as error:
        warnings.warn(f"tokenizing takes the slow path: {error}", stacklevel=1)
        return None
    encoder, number, strings = ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(Strings)
    uint8, int32, uint32, int64, float64 = (
        np.ctypeslib.ndpointer(dtype, flags="C") for dtype in (np.uint8, np.int32, np.uint32, np.int64, np.float64)
    )
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "new_encoder": (encoder, [number, number]),
        "delete_encoder": (None, [encoder]),
        "set_wordpiece": (None, [encoder, strings, int32, ctypes.c_char_p, number, number]),
        "set_byte_pairs": (None, [encoder, int32, int32, number]),
        "set_unigram": (None, [encoder, strings, float64, number]),
        "add_tokens": (None, [encoder, strings, int32, number]),
        "define_clusters": (None, [encoder, strings, strings, strings, uint8]),
        "encode": (number, [encoder, strings, number, uint32, int64, uint8, number]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
