"""From an entry of `data.train` or `data.valid` to the parts that are read, and to what is passed over."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bert_engine.data.files import hub, splits
from bert_engine.data.files.finding import ANY_TEXT, BY_SUFFIX, FileFilter, expand, real
from bert_engine.data.files.parts import File, InMemorySplits, Part
from bert_engine.data.files.qrels import find_qrels
from bert_engine.data.files.records import name_some
from bert_engine.support.errors import UserError


@dataclass
class Source:
    name: str
    parts: list[Part]
    validation: list[Part] = field(default_factory=list)  # Its own, where `parts` is the training split of a data set.
    passed_over: list[str] = field(default_factory=list)


def find_source(
    entries: Any,
    key: str,
    split: str = "train",
    outside: Sequence[Path] = (),
    rules: FileFilter = BY_SUFFIX,
    encoding: str | None = None,
) -> Source:
    """Takes a file, folder, glob, name of a data set or table in memory, or a list of them.

    Of a data set with several splits it gives `split`: train, validation or test. `key` is for messages.
    """
    entries = entries if isinstance(entries, list | tuple) else [entries]
    sources = [_find(entry, key, split, outside, rules) for entry in entries]
    seen: set[object] = set()
    parts = unseen([part for source in sources for part in source.parts], seen)
    validation = unseen([part for source in sources for part in source.validation], seen)
    for file in (part for part in parts + validation if isinstance(part, File)):
        file.encoding = encoding
    names = dict.fromkeys(name for source in sources for name in source.passed_over)
    passed_over = [name for name in names if real(Path(name)) not in seen]
    return Source(", ".join(source.name for source in sources), parts, validation, passed_over)


def unseen(parts: Sequence[Part], seen: set[object]) -> list[Part]:
    """Returns the parts that are not in `seen`, by whatever path they are reached, and adds them to it."""
    new = []
    for part in parts:
        if (identity := real(part.path) if isinstance(part, File) else part) not in seen:
            seen.add(identity)
            new.append(part)
    return new


def _find(entry: Any, key: str, split: str, outside: Sequence[Path], rules: FileFilter) -> Source:
    if not isinstance(entry, str | os.PathLike):
        in_memory = entry if isinstance(entry, InMemorySplits) else InMemorySplits(entry)
        return _of_data_set(str(in_memory), in_memory.splits, key, split)
    name = str(entry)
    if corpus := find_qrels(Path(os.path.expanduser(name)), key, split):
        return Source(name, [corpus[0]], [*corpus[1]])
    if verdicts := expand(name, key, outside, rules):
        return _of_files(name, verdicts, key, split, rules)
    if hub.names_data_set(name):
        return _of_data_set(name, hub.load_splits(name, key), key, split)
    if os.path.isdir(os.path.expanduser(name)):
        raise UserError(f"{key}: {name} holds no text files")
    where = "" if os.path.isabs(os.path.expanduser(name)) else f" (from the working folder, {Path.cwd()})"
    raise UserError(f"{key}: no file or folder matches {name}{where}")


def _of_files(name: str, verdicts: dict[Path, bool], key: str, split: str, rules: FileFilter) -> Source:
    paths = [path for path, wanted in verdicts.items() if wanted]
    if not paths:
        raise UserError(
            f"{key}: {name} holds no text files, only {name_some(list(verdicts))}; name a file, or use a glob, to read "
            "it anyway. With data.documents: files, a folder gives text files of any suffix"
        )
    splits.check_shards(paths)
    is_code = rules is ANY_TEXT and not all(map(BY_SUFFIX.takes, paths))  # Its train.py and test/ are no splits.
    found = {} if is_code else splits.by_split(paths)
    validation = []
    if chosen := splits.choose(found, split):
        others = {path for other in found if other != chosen for path in found[other]}
        paths = [path for path in paths if path not in others] if split == "train" else found[chosen]
        validation = found.get("validation", []) if split == "train" else []
    used = {*paths, *validation}
    passed_over = [str(path) for path in verdicts if path not in used]
    return Source(name, [File(path) for path in paths], [File(path) for path in validation], passed_over)


def _of_data_set(name: str, tables: dict[str, list[Part]], key: str, split: str) -> Source:
    usual = {splits.usual_name(own): own for own in reversed(tables)} | {own: own for own in tables}
    chosen = next(iter(tables)) if len(tables) == 1 else usual.get(splits.choose(usual, split) or "")
    if chosen is None:
        raise UserError(
            f"{key}: {name} has no {split} split, only {name_some(list(tables))}; name one, as in OWNER/NAME::SPLIT"
        )
    validation = usual.get("validation") if split == "train" and len(tables) > 1 else None
    passed_over = [f"the {own} split of {name}" for own in tables if own not in (chosen, validation)]
    return Source(name, tables[chosen], tables[validation] if validation else [], passed_over)
