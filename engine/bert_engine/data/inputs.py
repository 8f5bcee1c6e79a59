"""The text that a config names: which parts are trained on, which validate, and how they are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bert_engine.data.config import DataConfig, ReadingConfig
from bert_engine.data.files import Dialect, Part, Source, Text, TextOptions, check_dialect, find_source
from bert_engine.data.files.finding import ANY_TEXT, BY_SUFFIX, FileFilter, real
from bert_engine.data.files.sources import unseen
from bert_engine.data.fingerprints import digest, digest_parts
from bert_engine.support.errors import UserError


@dataclass(frozen=True)
class Inputs:
    train: list[Source]  # One for each entry of data.train. No part is in `valid` too.
    valid: list[Part]
    options: TextOptions
    passed_over: list[str]
    encoding: str | None = None

    @property
    def train_parts(self) -> list[Part]:
        return [part for source in self.train for part in source.parts]

    def open(self, part: Part) -> Text:
        return Text(part, self.options)

    def digests(self, cache: Path) -> tuple[str, str]:
        """Returns the digest of the training text, and that of the validation text."""
        column, documents, dialect = self.options
        keys: list[object] = [column, documents, dialect.quoting]
        if dialect != Dialect(dialect.quoting) or self.encoding:  # Otherwise the digest is that of release 2.
            keys += [dialect, self.encoding]
        train, valid = (digest(digest_parts(parts, cache), keys) for parts in (self.train_parts, self.valid))
        return train, valid


def find_to_score(entries: Any, config: ReadingConfig, outside: Sequence[Path] = ()) -> Source:
    """Returns what `predict` and `evaluate` read: of a data set, its test split."""
    rules = ANY_TEXT if config.documents == "files" else BY_SUFFIX
    source = find_source(entries, "FILE", "test", outside, rules, config.encoding)
    check_dialect(source.parts, config.dialect)
    return source


def find_inputs(
    config: DataConfig, outside: list[Path], rules: FileFilter = BY_SUFFIX, repeats: bool = False
) -> Inputs:
    """With `repeats`, an entry that names only files of earlier ones keeps them, since it reads them in its own way."""
    rules = ANY_TEXT if config.documents == "files" else rules
    given = config.valid_sources
    named = [find_source(given, "data.valid", "validation", outside, rules, config.encoding)] if given else []
    train = [find_source(entry, "data.train", "train", outside, rules, config.encoding) for entry in config.train]
    own_validation = [part for source in train for part in source.validation]
    passed_over = [name for source in train + named for name in source.passed_over]
    seen: set[object] = set()
    valid = unseen(named[0].parts, seen) if named else []
    scored = set(seen)
    for source in train:
        source.parts = unseen(source.parts, seen) or (unseen(source.parts, set(scored)) if repeats else [])
    if config.valid:
        passed_over += [part.name for part in unseen(own_validation, set(seen))]
    else:
        valid = unseen(own_validation, seen)
    if not any(source.parts for source in train):
        raise UserError("every file of data.train is also in data.valid; leave data.valid out to hold out a sample")
    check_dialect([*(part for source in train for part in source.parts), *valid], config.dialect)
    passed_over = [name for name in dict.fromkeys(passed_over) if real(Path(name)) not in seen]
    return Inputs(
        train, valid, TextOptions(config.text_column, config.documents, config.dialect), passed_over, config.encoding
    )
