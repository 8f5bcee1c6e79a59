"""What a run needs to go on if its fingerprints are of version 1: the files, rules and tokenizer that it began with."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bert_engine.data.config import DataConfig
from bert_engine.data.files import Dialect, File, Part, Source, Table, Text, TextOptions
from bert_engine.data.files.csv_tables import CsvTable
from bert_engine.data.files.finding import COMPANION, PLAIN_SUFFIXES, FileFilter, expand
from bert_engine.data.files.sources import unseen
from bert_engine.data.fingerprints import digest, hash_files
from bert_engine.data.inputs import Inputs
from bert_engine.data.tokenizers import Tokenizer, load_tokenizer
from bert_engine.data.tokenizers.special import USUAL_NAMES
from bert_engine.support.errors import UserError

_FORMATS = dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines")
_FORMATS |= {".csv": "CSV", ".tsv": "CSV", ".parquet": "Parquet"}


class _FirstCsv(CsvTable):
    """Empty surplus fields may follow a row, and a lone column ends at a tab."""

    def _name_surplus_column(self, lines: list[str]) -> None:
        pass

    def _fit(self, number: int, row: list[str], least: int) -> list[str]:
        width = len(self.columns)
        return super()._fit(number, row if "".join(row[width:]).strip() else row[:width], least)


class _FirstText(Text):
    def _open_table(self, dialect: Dialect) -> Table | None:
        table = super()._open_table(dialect)
        if not isinstance(table, CsvTable):
            return table
        dialect = dialect._replace(delimiter="\t" if len(table.columns) == 1 else None)
        return _FirstCsv(self._file, self._wanted.values(), dialect, keep_blank=False)


@dataclass(frozen=True)
class FirstInputs(Inputs):
    def open(self, part: Part) -> Text:
        return _FirstText(part, self.options)

    def digests(self, cache: Path) -> tuple[str, str]:
        return self._digest(self.train_parts, cache), self._digest(self.valid, cache)

    def _digest(self, parts: list[Part], cache: Path) -> str:
        paths = [Path(part.name) for part in parts]
        hashes = zip(hash_files(paths, cache), paths, strict=True)
        files = [digest(content, _FORMATS.get(_suffix(path))) for content, path in hashes]
        return digest(files, self.options.column, self.options.documents)


def find_inputs(config: DataConfig, outside: list[Path]) -> Inputs:
    """Every split is text to train on, and a folder called like a licence is not."""
    seen: set[object] = set()
    valid = unseen(_files(config.valid_sources, "data.valid", outside), seen)
    train = Source(", ".join(map(str, config.train)), unseen(_files(config.train, "data.train", outside), seen))
    return FirstInputs([train], valid, TextOptions(config.text_column, config.documents, Dialect("double")), [])


def find_tokenizer(named: str | None, own: str | Path | None, output: Path) -> tuple[Tokenizer, str]:
    """Returns the run's own, with a fingerprint that is empty if the config now names one with another vocabulary."""
    tokenizer, fingerprint = _load_tokenizer(Path(own or named or output))
    is_other = named and own and not tokenizer.get_vocab().items() <= load_tokenizer(named).get_vocab().items()
    return tokenizer, "" if is_other else fingerprint


def _load_tokenizer(folder: Path) -> tuple[Tokenizer, str]:
    """Returns the tokenizer.json as it stands, in which every special token stays text, and its fingerprint."""
    from transformers import PreTrainedTokenizerFast

    try:
        rules, settings = (json.loads((folder / f"tokenizer{end}.json").read_bytes()) for end in ("", "_config"))
        roles = {key: settings[key] for role in USUAL_NAMES if (key := f"{role}_token") in settings}
        file = str(folder / "tokenizer.json")
        wrapped = PreTrainedTokenizerFast(tokenizer_file=file, split_special_tokens=True, **roles)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise UserError(f"cannot read the tokenizer of the run, in {folder}: {error}") from None
    tokenizer = Tokenizer.from_transformers(wrapped, str(folder))
    added = [(token["id"], token["content"]) for token in rules["added_tokens"]]
    essence = [rules["normalizer"], rules["pre_tokenizer"], rules["model"], added, tokenizer.special]
    return tokenizer, hashlib.sha256(json.dumps(essence, sort_keys=True).encode()).hexdigest()


def _files(entries: Sequence[object], key: str, outside: list[Path]) -> list[Part]:
    files: list[Part] = []
    for entry in entries:
        if not (verdicts := expand(str(entry), key, outside, FileFilter(_is_taken, COMPANION))):
            raise UserError(f"{key}: no file or folder matches {entry}")
        files += [File(path) for path, wanted in verdicts.items() if wanted]
    return files


def _is_taken(path: Path) -> bool:
    return _suffix(path) in PLAIN_SUFFIXES or _suffix(path) in _FORMATS or _suffix(path)[1:].isdigit()


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in (".gz", ".bz2", ".xz") else path).suffix.lower()
