"""The folder that keeps trained vocabularies and token stores, and the making of those that it lacks."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from bert_engine.data.config import DataConfig
from bert_engine.data.files import Part, Text, name_some
from bert_engine.data.fingerprints import VERSION, digest
from bert_engine.data.inputs import Inputs
from bert_engine.data.store import split
from bert_engine.data.store.spool import Spool
from bert_engine.data.store.tokenizing import ChunkReader, tokenize
from bert_engine.data.store.tokens import TokenStore, UnusableStore
from bert_engine.data.tokenizers import Tokenizer, load_tokenizer
from bert_engine.data.tokenizers.coverage import measure_lost_characters
from bert_engine.data.tokenizers.vocabulary import train_tokenizer
from bert_engine.support.atomic import WriteError, replacing
from bert_engine.support.disk import read_json, write_json
from bert_engine.support.errors import UserError
from bert_engine.support.locks import locked
from bert_engine.support.progress import progress


class Stores(NamedTuple):
    train: TokenStore
    valid: TokenStore
    notes: dict[str, Any]  # the content of sources.json


class StoreCache:
    def __init__(
        self, folder: Path, inputs: Inputs, report: Callable[[str], None], show_progress: bool, is_new_run: bool
    ) -> None:
        self._is_new_run = is_new_run
        self._folder, self._inputs, self._report, self._show_progress = folder, inputs, report, show_progress

    def trained_tokenizer(self, text_digest: str, config: DataConfig) -> Tokenizer:
        folder = self._folder / f"vocabulary-{digest(VERSION, text_digest, config.vocab_size, config.vocab_type)}"
        files = [folder / "tokenizer.json", folder / "tokenizer_config.json"]
        if not all(map(read_json, files)):
            with self._lock(folder):
                if not all(map(read_json, files)):
                    texts = self._open(self._inputs.train_parts)
                    if all(text.is_empty() for text in texts):
                        raise _empty("train", texts)
                    self._report(f"Training a vocabulary of up to {config.vocab_size:,} tokens ({config.vocab_type})")
                    with replacing(folder) as draft:
                        train_tokenizer(texts, config.vocab_size, config.vocab_type).save(draft)
                        shutil.rmtree(folder, ignore_errors=True)
        return load_tokenizer(folder)

    def stores(self, name: str, tokenizer: Tokenizer, mend_cuts: bool) -> Stores:
        folder = self._folder / f"tokens-{name}"
        with suppress(UnusableStore, FileNotFoundError):  # Another process may be replacing it.
            return _open_stores(folder)
        with self._lock(folder):
            try:
                return _open_stores(folder)
            except UnusableStore as fault:
                if (folder / "sources.json").exists():
                    self._report(f"The token store is damaged, and is made again: {fault}")
            try:
                self._write_stores(folder, tokenizer, mend_cuts)
            except WriteError:
                raise  # What was tokenized is kept for the next try.
            except UserError:
                shutil.rmtree(folder, ignore_errors=True)  # The mended text will have another folder.
                raise
            shutil.rmtree(folder / "spool", ignore_errors=True)
            return _open_stores(folder)

    def _write_stores(self, folder: Path, tokenizer: Tokenizer, mend_cuts: bool) -> None:
        sources = {"train": [self._open(source.parts) for source in self._inputs.train]}
        if self._inputs.valid:  # First, since it is the smaller: a fault in it shows sooner.
            sources = {"valid": [self._open(self._inputs.valid)]} | sources
        texts = {name: [text for source in sources[name] for text in source] for name in sources}
        # This reads the start of every file, so a wrong column in the last one shows before any long work.
        if empty := [text.part.name for name in texts for text in texts[name] if text.is_empty()]:
            self._report(f"No text in {name_some(empty)}")
        spools, readers = {}, {}
        for name in sources:
            spool = spools[name] = Spool(folder / "spool" / name, tokenizer)
            formats = "; ".join(dict.fromkeys(text.format for text in texts[name]))
            earlier = f", going on after {spool.documents:,} documents" if spool.documents else ""
            self._report(f"Tokenizing data.{name} ({formats}){earlier}")
            size = sum(text.part.size for text in texts[name])
            with progress(f"Tokenizing data.{name}", size, self._show_progress) as advance:
                readers[name] = ChunkReader(sources[name], advance)
                tokenize(readers[name], tokenizer, spool, mend_cuts)
            if not spool.tokens:
                raise _empty(name, texts[name])

        (folder / "sources.json").unlink(missing_ok=True)
        for name in ("train", "valid"):
            shutil.rmtree(folder / name, ignore_errors=True)  # Another run may have a damaged store mapped.
        notes: dict[str, Any] = {name: {text.part.name: text.format for text in texts[name]} for name in texts}
        notes |= split.write_stores(spools["train"], spools.get("valid"), readers["train"].ends, folder)
        samples = [sample for name in sorted(readers) for sample in readers[name].samples]
        notes["lost"] = [measure_lost_characters(tokenizer, sample.texts()) for sample in samples]
        write_json(folder / "sources.json", notes)

    def _open(self, parts: Sequence[Part]) -> list[Text]:
        texts = [self._inputs.open(part) for part in parts]
        for text in texts if self._is_new_run else ():
            text.check_is_no_table(self._inputs.options)
        return texts

    def _lock(self, folder: Path) -> AbstractContextManager[None]:
        return locked(
            folder.with_suffix(".lock"), lambda: self._report(f"Waiting for another process to write {folder}")
        )


def _open_stores(folder: Path) -> Stores:
    if not (notes := read_json(folder / "sources.json")):
        raise UnusableStore(f"{folder} lacks its sources.json")
    return Stores(TokenStore(folder / "train"), TokenStore(folder / "valid"), notes)


def _empty(name: str, texts: Sequence[Text]) -> UserError:
    return UserError(f"data.{name} is empty: there is no text in {name_some([text.part.name for text in texts])}")
