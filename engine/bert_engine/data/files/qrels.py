"""Finds the files of a corpus in BEIR's or TREC's form: the documents, the queries, and a file of qrels a split."""

import re
from pathlib import Path

from bert_engine.data.files import splits
from bert_engine.data.files.finding import COMPANION
from bert_engine.data.files.parts import Qrels, content_suffix
from bert_engine.data.files.records import name_some
from bert_engine.support.errors import UserError

_CORPUS, _QUERIES = re.compile(r"corpus|collection"), re.compile(r"queries")
_TABLES = (".jsonl", ".json", ".tsv", ".csv", ".parquet", ".arrow")
_QRELS = re.compile(r"(.*[._-])?qrels\b.*|qrels_.*")


def find_qrels(path: Path, key: str, split: str) -> tuple[Qrels, list[Qrels]] | None:
    """Takes a corpus's folder, or a file of its qrels. Returns those of `split`, and with `train` also those of dev.

    Returns None for any other path.
    """
    if path.is_file() and (path.absolute().parent.name == "qrels" or _QRELS.fullmatch(path.name)):
        folder = path.absolute().parents[1] if path.absolute().parent.name == "qrels" else path.parent
        return (_in(folder, path), []) if _tables(folder, _CORPUS) else None
    files = _named(path, _QRELS) if path.is_dir() and _tables(path, _CORPUS) else []
    if not files:
        return None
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
    if not (queries := _tables(folder, _QUERIES)):
        raise UserError(f"{folder} has a corpus and qrels, but no queries.jsonl; put it there")
    return Qrels(qrels, corpus=_tables(folder, _CORPUS), queries=queries)


def _tables(folder: Path, name: re.Pattern[str]) -> list[Path]:
    """It passes over what people keep beside them, such as corpus.npy."""
    return [file for file in _named(folder, name) if content_suffix(file) in _TABLES]


def _named(folder: Path, name: re.Pattern[str]) -> list[Path]:
    """Returns the files that are called so but for their suffixes, and those in a folder that is."""
    found = [one for one in folder.glob("*") if name.fullmatch(one.name) or name.fullmatch(one.name.partition(".")[0])]
    files = (file for one in found for file in (one.glob("*") if one.is_dir() else [one]))
    return sorted(file for file in files if file.is_file() and not COMPANION.fullmatch(file.name))
