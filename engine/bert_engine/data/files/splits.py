"""Tells the splits of a data set apart by the names of its files and folders."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from bert_engine.data.files.parts import content_suffix
from bert_engine.data.files.tables import TABLE_SUFFIXES
from bert_engine.support.errors import UserError

_SPELLINGS = dict.fromkeys(("train", "training"), "train") | dict.fromkeys(("test", "testing", "eval"), "test")
_SPELLINGS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_STAND_INS = {"train": (), "validation": ("test",), "test": ("validation",)}
_SHARD = re.compile(r"(?!data-)(\w+)-\d{5}-of-\d{5}\b")  # As the Hugging Face hub names them, whatever the split.


def usual_name(split: str) -> str:
    """Returns a split's standard name, such as `validation` for `dev` and for `validation_matched`."""
    return _named_in(split) or split


def choose(available: Collection[str], split: str) -> str | None:
    return next((name for name in (split, *_STAND_INS.get(split, ())) if name in available), None)


def by_split(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Groups files by split, if most of them name one or are tables. Among many articles, one on trains is no split."""
    if len(paths) < 2:
        return {}
    root = Path(os.path.commonpath([path.absolute() for path in paths]))
    splits: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        if split := _split_of(path, path.absolute().relative_to(root).parts):
            splits[split].append(path)
    named = [path for split in splits.values() for path in split]
    tables = "train" in splits and all(content_suffix(path) in TABLE_SUFFIXES for path in named)
    return dict(splits) if len(splits) > 1 and (tables or 2 * len(named) > len(paths)) else {}


def check_shards(paths: Sequence[Path]) -> None:
    """A folder of `save_to_disk` lists its files, so a copy that lacks one can be noticed."""
    for folder in {path.parent for path in paths if path.suffix == ".arrow"}:
        try:
            names = [entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]
        except (OSError, ValueError, KeyError, TypeError):
            continue
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise UserError(f"{folder} lacks {missing[0]}, which its state.json lists; copy the data set again")


def _split_of(path: Path, names: Sequence[str]) -> str | None:
    if len(names) > 1 and (path.parent.parent / "dataset_dict.json").is_file():
        return usual_name(path.parent.name)
    shard = _SHARD.match(path.name)
    return next(filter(None, map(_named_in, names)), shard[1] if shard else None)


def _named_in(name: str) -> str | None:
    return next((_SPELLINGS[word] for word in re.findall(r"[^\W\d_]+", name.lower()) if word in _SPELLINGS), None)
