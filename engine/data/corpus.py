"""From the `data` section of a config to a tokenizer and two token stores, each made once and then reused."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engine.data.config import DataConfig
from engine.data.disk import locked, read_json, write_json
from engine.data.files.documents import TextFile
from engine.data.files.finding import find_files, name_some
from engine.data.fingerprints import Fingerprints, digest, digest_files
from engine.data.progress import byte_progress
from engine.data.store import split
from engine.data.store.spool import Spool
from engine.data.store.tokenizing import tokenize
from engine.data.store.tokens import FORMAT_VERSION, TokenStore, UnusableStore
from engine.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from engine.data.tokenizers.vocabulary import train_tokenizer
from engine.errors import UserError

_LISTED_FILES = 30
_USUAL_UNKNOWN_SHARE = 0.02


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: TokenStore
    valid: TokenStore
    fingerprints: Fingerprints

    def frequency_loss(self) -> float:
        """The validation loss, in nats, of guessing each token by its frequency in training (plus one)."""
        ordinary = ~self.tokenizer.is_special
        train, valid = self.train.counts[ordinary] + 1, self.valid.counts[ordinary]
        return float(-(valid * np.log(train / train.sum())).sum() / max(valid.sum(), 1))


def prepare_corpus(
    config: DataConfig,
    output: Path,
    *,
    default_tokenizer: str | Path | None = None,
    resuming: Fingerprints | None = None,
    report: Callable[[str], None] | None = None,
    show_progress: bool = False,
) -> Corpus:
    """Any number of processes may call this at once: one does the work, and the others wait for it.

    With `resuming`, text or a tokenizer other than that run's is refused before anything is tokenized.
    """
    cache = config.cache or output / "cache"
    try:
        work = _Preparation(config, cache, output, report or (lambda _: None), show_progress)
        source = config.tokenizer or default_tokenizer
        given = load_tokenizer(source) if source else None
        train_text, valid_text = (work.digest_text(paths) for paths in (work.train, work.valid))
        text = digest(train_text, valid_text)
        if resuming and resuming.text != text:
            raise _changed("the text of data.train or data.valid", output)
        tokenizer = given or work.trained_tokenizer(cache / f"vocabulary-{digest(train_text, config.vocab_size)}")
        if resuming and resuming.tokenizer != tokenizer.fingerprint:
            raise _changed("the tokenizer (data.tokenizer)", output)
        stores = work.stores(cache / f"tokens-{digest(FORMAT_VERSION, text, tokenizer.fingerprint)}", tokenizer)
    except OSError as error:
        raise UserError(
            f"cannot write the token store in {cache}: {error.strerror or error}; "
            "make room or allow writing there, or set data.cache to another folder"
        ) from None
    return Corpus(tokenizer, *stores, Fingerprints(text, tokenizer.fingerprint))


def _changed(what: str, output: Path) -> UserError:
    return UserError(
        f"{what} has changed since the run in {output} began, so it cannot go on with the same batches; "
        "put back what it had, or start a new run with another output"
    )


class _Preparation:
    def __init__(
        self, config: DataConfig, cache: Path, output: Path, report: Callable[[str], None], show_progress: bool
    ) -> None:
        self._config, self._cache, self._report, self._show_progress = config, cache, report, show_progress
        self.valid, skipped = find_files(config.valid or (), "data.valid", [cache, output])
        named, also_skipped = find_files(config.train, "data.train", [cache, output])
        reserved = {path.resolve() for path in self.valid}
        self.train = [path for path in named if path.resolve() not in reserved]
        if not self.train:
            raise UserError("every file of data.train is also in data.valid; leave data.valid out to hold out a sample")
        for key, paths in (("data.train", self.train), ("data.valid", self.valid)):
            if paths:
                report(f"{key}: {name_some(paths, _LISTED_FILES)}")
        if skipped or also_skipped:
            report(f"Passed over, as not part of the text: {name_some(list(dict.fromkeys(also_skipped + skipped)))}")

    def digest_text(self, paths: list[Path]) -> str:
        return digest(digest_files(paths, self._cache), self._config.text_column, self._config.documents)

    def trained_tokenizer(self, folder: Path) -> Tokenizer:
        if not folder.exists():
            with self._lock(folder):
                if not folder.exists():
                    files = self._inspect(self.train)
                    self._report(f"Training a vocabulary of up to {self._config.vocab_size:,} tokens")
                    draft = folder.with_suffix(".draft")
                    train_tokenizer(files, self._config.vocab_size).save(draft)
                    draft.rename(folder)
        return load_tokenizer(folder)

    def stores(self, folder: Path, tokenizer: Tokenizer) -> tuple[TokenStore, TokenStore]:
        stores = _open_stores(folder)
        if stores is None:
            with self._lock(folder):
                try:
                    stores = _open_stores(folder) or self._write_stores(folder, tokenizer)
                except UserError:
                    shutil.rmtree(folder, ignore_errors=True)  # The mended text will have another folder.
                    raise
                shutil.rmtree(folder / "spool", ignore_errors=True)
        self._summarize(folder, tokenizer, *stores)
        return stores

    def _summarize(self, folder: Path, tokenizer: Tokenizer, train: TokenStore, valid: TokenStore) -> None:
        origin = "" if self.valid else ", held out of data.train"
        self._report(
            f"Training text: {train.documents:,} documents, {train.tokens:,} tokens. "
            f"Validation text{origin}: {valid.documents:,} documents, {valid.tokens:,} tokens."
        )
        unknown = 0 if tokenizer.special.unk is None else train.counts[tokenizer.special.unk] / train.tokens
        if unknown > _USUAL_UNKNOWN_SHARE:
            self._report(
                f"Warning: {unknown:.0%} of the tokens are unknown to the tokenizer; "
                "set data.tokenizer to one that suits this text, or train one with a larger data.vocab_size"
            )
        if copies := read_json(folder / "sources.json").get("left_out"):
            self._report(f"Left out of training, as copies of validation text: {copies:,} documents")

    def _write_stores(self, folder: Path, tokenizer: Tokenizer) -> tuple[TokenStore, TokenStore]:
        files = {"train": self._inspect(self.train), "valid": self._inspect(self.valid)}
        # This reads the start of every file, so a wrong column in the last one shows before any long work.
        if empty := [file.path for file in files["train"] + files["valid"] if file.is_empty()]:
            self._report(f"No text in {name_some(empty)}")
        # The validation text first: it is the smaller, so a fault in it shows sooner.
        spools = {
            name: self._tokenize(name, files[name], folder, tokenizer) for name in ("valid", "train") if files[name]
        }
        (folder / "sources.json").unlink(missing_ok=True)
        for name in files:
            shutil.rmtree(folder / name, ignore_errors=True)  # Another run may have a damaged store mapped.
        left_out = 0
        if self.valid:
            left_out = split.write_with_valid(spools["train"], spools["valid"], folder, tokenizer.vocab_size)
        else:
            split.write_with_holdout(spools["train"], folder, tokenizer.vocab_size)
        listing = {name: {str(file.path): file.format for file in files[name]} for name in files}
        write_json(folder / "sources.json", {**listing, "left_out": left_out})
        return TokenStore(folder / "train"), TokenStore(folder / "valid")

    def _tokenize(self, name: str, files: list[TextFile], folder: Path, tokenizer: Tokenizer) -> Spool:
        spool = Spool(folder / "spool" / name, tokenizer)
        formats = "; ".join(dict.fromkeys(file.format for file in files))
        earlier = f", going on after {spool.documents:,} documents" if spool.documents else ""
        self._report(f"Tokenizing data.{name} ({formats}){earlier}")
        size = sum(file.path.stat().st_size for file in files)
        with byte_progress(f"Tokenizing data.{name}", size, self._show_progress) as advance:
            tokenize(files, tokenizer, spool, advance)
        if not spool.tokens:
            raise UserError(f"data.{name} is empty: there is no text in {name_some([file.path for file in files])}")
        return spool

    def _inspect(self, paths: list[Path]) -> list[TextFile]:
        return [TextFile.inspect(path, self._config) for path in paths]

    def _lock(self, folder: Path) -> AbstractContextManager[None]:
        return locked(
            folder.with_suffix(".lock"), lambda: self._report(f"Waiting for another process to write {folder}")
        )


def _open_stores(folder: Path) -> tuple[TokenStore, TokenStore] | None:
    with suppress(UnusableStore):
        if (folder / "sources.json").exists():
            return TokenStore(folder / "train"), TokenStore(folder / "valid")
    return None
