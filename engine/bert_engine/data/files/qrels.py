"""Finds the files of a corpus in BEIR's or TREC's form: the documents, the queries, and a file of qrels a split."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from bert_engine.data.files import splits
from bert_engine.data.files.parts import File
from bert_engine.data.files.records import name_some
from bert_engine.support.errors import UserError

_CORPUS, _QUERIES = re.compile(r"corpus|collection"), re.compile(r"queries")
_QRELS = re.compile(r"(.*[._-])?qrels\b.*|qrels_.*")


@dataclass
class Qrels(File):
    """The judgements of one split. It stands for the whole corpus among the parts of a source."""

    corpus: list[Path] = field(default_factory=list)
    queries: list[Path] = field(default_factory=list)


def find_qrels(path: Path, key: str, split: str) -> tuple[Qrels, list[Qrels]] | None:
    """Takes a corpus's folder, or a file of its qrels. Returns those of `split`, and with `train` also those of dev.

    Returns None for any other path.
    """
    if path.is_file() and (path.absolute().parent.name == "qrels" or _QRELS.fullmatch(path.name)):
        folder = path.absolute().parents[1] if path.absolute().parent.name == "qrels" else path.parent
        if not _named(folder, _CORPUS) or not _named(folder, _QUERIES):
            raise UserError(f"{key}: {path} needs corpus.jsonl and queries.jsonl in {folder}; put them there")
        return _in(folder, path), []
    files = _named(path, _QRELS) if path.is_dir() and _named(path, _CORPUS) else []
    if not files:
        return None
    if not _named(path, _QUERIES):
        raise UserError(f"{key}: {path} has a corpus and qrels, but no queries.jsonl; put it there")
    by_split: dict[str, list[Path]] = {}
    for file in files:
        by_split.setdefault(splits.usual_name(file.name), []).append(file)
    unnamed = files if len(files) == 1 and not by_split.keys() & {"train", "validation", "test"} else []
    chosen = by_split.get(splits.choose(by_split, split) or "", unnamed)
    if len(chosen) != 1:
        raise UserError(f"{key}: {path} must have the qrels of one {split} split; name one of {name_some(files)}")
    own_validation = by_split.get("validation", []) if split == "train" else []
    return _in(path, chosen[0]), [_in(path, file) for file in own_validation[:1]]


def _in(folder: Path, qrels: Path) -> Qrels:
    return Qrels(qrels, corpus=_named(folder, _CORPUS), queries=_named(folder, _QUERIES))


def _named(folder: Path, name: re.Pattern[str]) -> list[Path]:
    """Returns the files that are called so but for their suffixes, and those in a folder that is."""
    found = [one for one in folder.glob("*") if name.fullmatch(one.name) or name.fullmatch(one.name.partition(".")[0])]
    files = (file for one in found for file in (one.glob("*") if one.is_dir() else [one]))
    return sorted(file for file in files if file.is_file() and not file.name.startswith("."))
