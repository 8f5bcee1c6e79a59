"""A Hugging Face data set by its name, through the `datasets` library."""

import os
import re
from pathlib import Path

from bert_engine.data.files.finding import PLAIN_SUFFIXES
from bert_engine.data.files.parts import File, InMemory, Part, content_suffix
from bert_engine.data.files.tables import TABLE_SUFFIXES
from bert_engine.data.files.workbooks import WORKBOOK_SUFFIXES
from bert_engine.support.errors import UserError

# `datasets` judges the split, which may be sliced and joined: train[:1000], train[:10%]+test.
_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(:(?P<subset>[\w.-]*))?(:(?P<split>[^/]+))?", re.ASCII)


def names_data_set(source: str) -> bool:
    """Returns whether `source` is OWNER/NAME[:SUBSET[:SPLIT]], and does not look more like a mistyped path."""
    found = _NAME.fullmatch(source)
    if not found or os.path.lexists(found["owner"]):
        return False
    return content_suffix(Path(found["name"])) not in (PLAIN_SUFFIXES | TABLE_SUFFIXES | WORKBOOK_SUFFIXES) - {""}


def load_splits(source: str, key: str) -> dict[str, list[Part]]:
    """Returns the parts of each split, or of the one that `source` names."""
    found = _NAME.fullmatch(source)
    assert found
    not_here = f"{key}: no file or folder matches {source} (from the working folder, {Path.cwd()})"
    try:
        import datasets
    except ImportError:
        raise UserError(f"{not_here}; if it is a Hugging Face data set, run: pip install datasets") from None
    try:
        loaded = datasets.load_dataset(found["name"], found["subset"] or None, split=found["split"])
    except Exception as error:  # Those of the network, of the hub and of each format.
        reason = " ".join(str(error).split())
        raise UserError(
            f"{not_here}, and Hugging Face did not give it as a data set (OWNER/NAME[:SUBSET[:SPLIT]]): {reason:.600}"
        ) from None
    splits = loaded if isinstance(loaded, dict) else {found["split"]: loaded}
    is_sliced = "[" in (found["split"] or "")  # Its files in the cache still hold the whole split.
    return {
        str(split): [File(Path(file["filename"])) for file in data.cache_files if not is_sliced]
        or [InMemory.of(data, source)]
        for split, data in splits.items()
    }
