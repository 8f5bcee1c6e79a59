"""`bert-engine evaluate` for masked LM: a run's validation, on any file and any model."""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bert_engine.config.run import RunConfig
from bert_engine.data.batches import validation_batches
from bert_engine.data.config import DataConfig
from bert_engine.data.files import Layout, Text, find_source
from bert_engine.data.files.finding import ANY_TEXT, BY_SUFFIX
from bert_engine.data.store.spool import Spool
from bert_engine.data.store.tokenizing import Reader, tokenize
from bert_engine.data.store.tokens import TokenStore, write_store
from bert_engine.data.tokenizers import Tokenizer, load_tokenizer
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.runtime.distributed.world import join_world
from bert_engine.runtime.precision import HALF_TYPES, set_precision
from bert_engine.support.errors import UserError
from bert_engine.support.yaml_mapping import read_mapping
from bert_engine.tasks import load_config
from bert_engine.tasks.masked_lm import scoring
from bert_engine.training.folder import RunFolder
from bert_engine.training.run import on_this_device
from bert_engine.training.steps import Validator

# Those that a run hands on.
_DATA_KEYS = ("text_column", "documents", "quoting", "seq_length", "mask_ratio", "valid_mask_ratio", "whole_word_mask")
_KEYS = (*(f"data.{key}" for key in (*_DATA_KEYS, "tokenizer")), "engine.device", "engine.precision")
_TOKENS_AT_A_TIME = 1 << 13


def evaluate(source: Pretrained, file: str, changes: Mapping[str, Any]) -> dict[str, float]:
    config = _config(source, file, changes)
    world = join_world(config.engine.device)
    precision = on_this_device(config, world).engine.precision
    tokenizer = load_tokenizer(config.data.tokenizer or source.folder)
    if tokenizer.vocab_size > source.config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens; {source.name} has {source.config.vocab_size}"
        )

    @contextmanager
    def evaluating() -> Iterator[None]:
        with torch.no_grad(), torch.autocast(world.device.type, HALF_TYPES.get(precision), precision != "fp32"):
            yield

    with tempfile.TemporaryDirectory() as scratch:
        store = _tokenized(config.data, tokenizer, Path(scratch))
        valid, length = validation_batches(store, tokenizer, config.data), config.data.seq_length
        model = source.load().to(world.device)
        set_precision(model, precision, world.device)
        validator = Validator(model, world, evaluating, max(1, _TOKENS_AT_A_TIME // length))
        scores = scoring.score(validator, valid)
    print(f"Scored {valid.batch_size:,} rows of {length} tokens, from a text of {store.tokens:,}", file=sys.stderr)
    return {name.removeprefix("valid_"): value for name, value in scores.items()}


def _config(source: Pretrained, file: str, changes: Mapping[str, Any]) -> RunConfig:
    run, longest = RunFolder(source.folder.absolute().parent), source.config.max_length
    data = {"train": file, "seq_length": min(DataConfig.model_fields["seq_length"].default, longest)}
    if run.template.is_dir() and run.config.is_file():
        data |= {key: value for key, value in read_mapping(run.config)["data"].items() if key in _DATA_KEYS}
    if "data.mask_ratio" in changes:
        data["valid_mask_ratio"] = None
    config = load_config({"data": data, "model": {"init_from": source.name}}, changes)
    if unused := sorted(changes.keys() - {*_KEYS, "task.name"}):
        raise UserError(f"{unused[0]} has no effect here; the keys are {', '.join(_KEYS)}")
    if config.data.seq_length > longest:
        raise UserError(
            f"data.seq_length ({config.data.seq_length}) must be at most {longest}, as {source.name} has it"
        )
    return config


def _tokenized(config: DataConfig, tokenizer: Tokenizer, folder: Path) -> TokenStore:
    layout = Layout(config.text_column, config.documents, config.quoting)
    rules = ANY_TEXT if config.documents == "files" else BY_SUFFIX
    source, spool = find_source(config.train, "FILE", "test", [], rules), Spool(folder / "spool", tokenizer)
    tokenize(Reader([[Text(part, layout) for part in source.parts]], lambda _: None), tokenizer, spool, True)
    if not spool.tokens:
        raise UserError(f"there is no text in {source.name}")
    spans = ((np.zeros_like(records["length"]), records["length"]) for records in spool.records())
    write_store(folder, tokenizer.vocab_size, spool.select(spans))
    return TokenStore(folder)
