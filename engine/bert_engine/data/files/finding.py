"""Finds the files that a path or a glob names, and those among them that are no part of the text."""

import glob
import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bert_engine.data.files.parts import File, content_suffix
from bert_engine.data.files.tables import BINARY_SUFFIXES, TABLE_SUFFIXES, TAGGED_SUFFIXES
from bert_engine.data.files.workbooks import WORKBOOK_SUFFIXES
from bert_engine.support.errors import UserError

PYDOC = "pydoc_data.topics"

# WikiExtractor's files have no suffix.
PLAIN_SUFFIXES = {"", ".txt", ".text", ".md", ".rst", ".raw", ".tokens", ".train", ".valid", ".test"}
# What people and tools leave beside the shards of a corpus.
_TOOL_FOLDER = re.compile(r"[.].*|__.*__|__macosx", re.IGNORECASE | re.DOTALL)
COMPANION = re.compile(
    r"""[.].* | ~[$].* | __.*__ | __macosx | _success | read.?me([._ -].*)?
    | (licen[cs]e|copying|changelog|(md5|sha\d*|check)sums)([.](txt|md|rst))?
    | (dataset_infos?|dataset_dict|metadata|manifest|state)[.]json | cache-\w+[.]arrow""",
    re.VERBOSE | re.IGNORECASE,
)


class FileFilter(NamedTuple):
    """A folder gives the files that `takes` accepts, outside the subfolders whose names `skips` matches."""

    takes: Callable[[Path], bool]
    skips: re.Pattern[str] = _TOOL_FOLDER


def _has_corpus_suffix(path: Path) -> bool:
    suffix = content_suffix(path)
    return suffix in PLAIN_SUFFIXES or suffix in TABLE_SUFFIXES or suffix[1:].isdigit()


def _holds_text(path: Path) -> bool:
    if content_suffix(path) in BINARY_SUFFIXES:
        return True
    try:
        with File(path).text(errors="replace") as text:
            return "\0" not in text.read(1 << 13)
    except UserError:
        return _has_corpus_suffix(path)  # Such a file is meant to be read, which will say what is wrong with it.


UNTAGGED, ANY_TEXT = FileFilter(_has_corpus_suffix), FileFilter(_holds_text)
BY_SUFFIX = FileFilter(lambda path: _has_corpus_suffix(path) or content_suffix(path) in (*TAGGED_SUFFIXES, ".dev"))


def pydoc_path() -> Path | None:
    spec = importlib.util.find_spec("pydoc_data") and importlib.util.find_spec(PYDOC)
    return Path(spec.origin) if spec and spec.origin else None


def real(path: Path) -> Path:
    """Resolves links. `Path.resolve` would raise an error for a link to itself."""
    return Path(os.path.realpath(path))


def expand(source: str, key: str, outside: Sequence[Path], rules: FileFilter) -> dict[Path, bool]:
    """Returns every path that `source` names, in a fixed order, and whether each is to be read.

    A folder or glob does not reach down into `outside`, so a run's output may lie within the folder of its text.
    """
    if source == PYDOC and (topics := pydoc_path()):
        return {topics: True}
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return {path: True}
    if os.path.exists(path) and not path.is_dir():
        raise UserError(f"{key}: {source} is a pipe or a device, which cannot be read twice; save the text to a file")
    barred = [real(folder) for folder in outside if not real(path).is_relative_to(real(folder))]
    if os.path.isdir(path):
        # A workbook beside other files is more often their copy, or notes on them.
        found = dict(_walk(path, barred, rules))
        return found if any(found.values()) else {one: _is_workbook(one) for one in found}
    verdicts: dict[Path, bool] = {}
    for match in sorted(map(Path, glob.glob(str(path), recursive=True))):
        if any(map(real(match).is_relative_to, barred)):
            verdicts[match] = False
        elif match.is_dir() and not rules.skips.fullmatch(match.name):
            verdicts |= _walk(match, barred, rules)
        else:
            verdicts[match] = _may_be_text(match) and (rules is not ANY_TEXT or _holds_text(match))
    return verdicts


def _walk(folder: Path, barred: list[Path], rules: FileFilter) -> Iterator[tuple[Path, bool]]:
    barred = [*barred, real(folder)]  # A link back to a parent must not loop.
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}") from None
    for path in (folder / name for name in names):
        if os.path.isdir(path) and not rules.skips.fullmatch(path.name) and real(path) not in barred:
            yield from _walk(path, barred, rules)
        else:
            yield path, _may_be_text(path) and rules.takes(path)


def _is_workbook(path: Path) -> bool:
    return _may_be_text(path) and content_suffix(path) in WORKBOOK_SUFFIXES


def _may_be_text(path: Path) -> bool:
    """Returns False for a folder, a pipe, a broken link, and a companion such as a README."""
    return os.path.isfile(path) and not COMPANION.fullmatch(path.name)
