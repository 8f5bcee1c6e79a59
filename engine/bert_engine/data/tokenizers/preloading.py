"""Fills the tokenizers' cache in another process, while this one imports torch."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from bert_engine.data.tokenizers import cache
from bert_engine.data.tokenizers.reading import find_tokenizer, has_tokenizer
from bert_engine.data.tokenizers.tokenizer import load_tokenizer

# Where transformers finds torch, it imports that and much else, though no tokenizer needs them.
_PROGRAM = """
import sys
sys.path[:], sys.modules["torch"] = {path!a}, None
from bert_engine.data.tokenizers.preloading import fill_cache
fill_cache(*{arguments!a})
"""


@contextmanager
def preloading(model: str | Path | None, masked_lm: bool = False, saves: bool = False) -> Iterator[None]:
    """By the end of the block the cache has the tokenizer of a model's folder, and with `saves` its saved files too.

    A failure is not reported, since the load that follows meets it again.
    """
    child = None
    with suppress(OSError):
        if model and "torch" not in sys.modules and (folder := _uncached(Path(model).expanduser(), masked_lm)):
            program = _PROGRAM.format(path=list(map(str, sys.path)), arguments=(str(folder), masked_lm, saves))
            silent = subprocess.DEVNULL
            child = subprocess.Popen([sys.executable, "-c", program], stdin=silent, stdout=silent, stderr=silent)
    try:
        yield
        if child:
            child.wait()
    finally:
        if child:
            child.kill()
            child.wait()


def fill_cache(folder: str, masked_lm: bool, saves: bool) -> None:
    tokenizer = load_tokenizer(folder, masked_lm)
    if saves:
        with TemporaryDirectory() as scratch:
            shutil.copy(Path(folder, "config.json"), scratch)
            tokenizer.save(Path(scratch))


def _uncached(model: Path, masked_lm: bool) -> Path | None:
    folder = find_tokenizer(model) if model.is_dir() else model
    return folder if has_tokenizer(folder) and cache.lacks(cache.reading_key(folder, masked_lm)) else None
