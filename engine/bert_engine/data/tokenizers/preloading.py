"""Fills the tokenizers' cache in another process, while this one imports torch."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bert_engine.data.tokenizers import cache
from bert_engine.data.tokenizers.reading import find_tokenizer, has_tokenizer

# transformers imports torch if it finds it, though no tokenizer needs it.
_PROGRAM = """
import sys
sys.path[:], sys.modules["torch"] = sys.argv[2:], None
from bert_engine.data.tokenizers import load_tokenizer
load_tokenizer(sys.argv[1], masked_lm=False)
"""


@contextmanager
def preloading(model: str) -> Iterator[None]:
    """By the end of the block, the tokenizer of a model's folder is in the cache, if it can be.

    A failure is not reported: the load that follows meets it again. Once torch is imported, there is no wait to use.
    """
    folder = Path(model).expanduser()
    folder = find_tokenizer(folder) if folder.is_dir() else folder
    if "torch" in sys.modules or not has_tokenizer(folder) or not cache.lacks(cache.files_key(folder, False)):
        yield
        return
    command = [sys.executable, "-c", _PROGRAM, str(folder), *sys.path]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        try:
            yield
            child.wait()
        finally:
            child.kill()
