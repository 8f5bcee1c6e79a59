"""Finds the files that `data.train` and `data.valid` name."""

import glob
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.errors import UserError

PYDOC = "pydoc_data.topics"

_COMPRESSED = (".gz", ".bz2", ".xz")
# WikiExtractor's files have no suffix.
_CORPUS_SUFFIXES = {"", ".txt", ".text", ".md", ".rst", ".raw", ".tokens", ".train", ".valid", ".test"}
_CORPUS_SUFFIXES |= {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
# What people and tools leave beside the shards of a corpus.
_COMPANION = re.compile(
    r"""[.].* | ~[$].* | __.*__ | __macosx | _success | read.?me([._ -].*)?
    | (licen[cs]e|copying|changelog|(md5|sha\d*|check)sums)([.](txt|md|rst))?
    | (dataset_infos?|dataset_dict|metadata|manifest|state)[.]json""",
    re.VERBOSE | re.IGNORECASE,
)


def content_suffix(path: Path) -> str:
    """`.csv` for Part1.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def pydoc_path() -> Path | None:
    spec = importlib.util.find_spec("pydoc_data") and importlib.util.find_spec(PYDOC)
    return Path(spec.origin) if spec and spec.origin else None


def find_files(sources: Sequence[str], key: str, outside: Sequence[Path] = ()) -> tuple[list[Path], list[Path]]:
    """The files to read, each once and in a fixed order, and the ones that were passed over.

    A folder or glob does not reach down into `outside`, so a run's output may lie within the folder of its text.
    """
    used: dict[Path, Path] = {}
    skipped: list[Path] = []
    for source in sources:
        wanted, unwanted = _expand(source, key, outside)
        if not wanted:
            seen = f", only {name_some(unwanted)}; name a file, or use a glob, to read it anyway" if unwanted else ""
            raise UserError(f"{key}: {source} holds no text files{seen}")
        for path in wanted:
            used.setdefault(path.resolve(), path)
        skipped += unwanted
    return list(used.values()), [path for path in skipped if path.resolve() not in used]


def name_some(names: Sequence[object], limit: int = 8) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + rest


def _expand(source: str, key: str, outside: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    if source == PYDOC and (topics := pydoc_path()):
        return [topics], []
    path = Path(source).expanduser()
    if path.is_file():
        return [path], []
    if path.exists() and not path.is_dir():
        raise UserError(f"{key}: {source} is a pipe or a device, which cannot be read twice; save the text to a file")
    barred = [folder.resolve() for folder in outside if not path.resolve().is_relative_to(folder.resolve())]
    if path.is_dir():
        verdicts = {file: _is_corpus_file(file) for file in _walk(path, barred)}
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            where = "" if path.is_absolute() else f" (from the working folder, {Path.cwd()})"
            raise UserError(f"{key}: no file or folder matches {source}{where}")
        verdicts = {}
        for match in matches:
            if _is_companion(match) or any(map(match.resolve().is_relative_to, barred)):
                verdicts[match] = False
            elif match.is_dir():
                verdicts |= {file: _is_corpus_file(file) for file in _walk(match, barred)}
            else:
                verdicts[match] = True
    return [file for file in verdicts if verdicts[file]], [file for file in verdicts if not verdicts[file]]


def _walk(folder: Path, barred: list[Path]) -> Iterator[Path]:
    barred = [*barred, folder.resolve()]  # A link back to a parent must not loop.
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}") from None
    for path in (folder / name for name in names):
        if not path.is_dir():
            yield path
        elif not _is_companion(path) and path.resolve() not in barred:
            yield from _walk(path, barred)


def _is_companion(path: Path) -> bool:
    return bool(_COMPANION.fullmatch(path.name))


def _is_corpus_file(path: Path) -> bool:
    suffix = content_suffix(path)
    return not _is_companion(path) and (suffix in _CORPUS_SUFFIXES or suffix[1:].isdigit())
