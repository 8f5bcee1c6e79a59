"""The model that a run starts from: a new one, or that of `model.init_from`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bert_engine.config.run import DROPOUT_KEYS, RunConfig
from bert_engine.data.tokenizers import Tokenizer, has_tokenizer, load_tokenizer
from bert_engine.models.config import EncoderConfig
from bert_engine.models.huggingface.folders import find_weights, hub_name_of
from bert_engine.models.huggingface.hf_weights import notices
from bert_engine.models.huggingface.pretrained import Pretrained, find_folder
from bert_engine.models.keys import config_from_keys
from bert_engine.support.errors import UserError
from bert_engine.training.reuse import once


@contextmanager
def _about(key: str = "model.init_from") -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def find_source(name: str) -> Pretrained:
    """The runs of a sweep ask the hub once, so that all start from one revision."""
    find = functools.partial(Pretrained.find, name)
    with _about():
        return once(("source", name), find) if hub_name_of(name) else find()


def weight_files(source: Pretrained) -> list[Path]:
    """Returns the source's weight files, and downloads them if they are on the hub."""
    with _about():
        return source.weight_files()


def local_weight_files(name: str) -> list[Path]:
    """Returns nothing for a name on the hub, and for a folder that is gone or no longer holds a model."""
    with suppress(UserError):
        if Path(name).expanduser().is_dir():
            return Pretrained.find(name).weight_files()
    return []


def fetch(name: str, key: str) -> Path:
    """Returns the folder with all that a run needs. Unlike `find_source`, it does not need the extension built."""
    with _about(key):
        folder = find_folder(name)
        if not Path(name).expanduser().is_dir():
            find_weights(folder, name)
        return folder


def check_tokenizer(config: RunConfig, source: Pretrained, masked_lm: bool = True) -> Tokenizer:
    """Returns the run's tokenizer. `data.tokenizer` may be the source's, or that with added tokens, or one it lacks."""
    given, name, has_own = config.data.tokenizer, config.model.init_from, has_tokenizer(source.folder)
    if not has_own and not given:
        raise UserError(f"{name} has no tokenizer files; name its tokenizer as data.tokenizer")
    tokenizer = load_tokenizer(given or source.folder, masked_lm)
    if given and has_own and not _extends(tokenizer, load_tokenizer(source.folder, masked_lm)):
        raise UserError(f"data.tokenizer ({given}) is not the tokenizer of model.init_from ({name}); leave it out")
    if config.model.lora and tokenizer.vocab_size > source.config.vocab_size:
        raise UserError(
            f"{given or name} has {tokenizer.vocab_size} tokens, but the model has embeddings for "
            f"{source.config.vocab_size}, and model.lora would leave the added ones untrained"
        )
    return tokenizer


def _extends(tokenizer: Tokenizer, own: Tokenizer) -> bool:
    if tokenizer.vocab_size <= own.vocab_size:
        return tokenizer.fingerprint == own.fingerprint
    return own.get_vocab().items() <= tokenizer.get_vocab().items()


def from_scratch(config: RunConfig, tokenizer: Tokenizer) -> EncoderConfig:
    special = {name: getattr(tokenizer.special, name) for name in ("pad", "cls", "sep")}
    return config_from_keys(config.model.model_dump(), tokenizer.vocab_size, special)


def continued(config: RunConfig, source: EncoderConfig, tokenizer: Tokenizer | None = None) -> EncoderConfig:
    """Returns `source` with the run's dropout, and with room for its rows and for the tokens of `tokenizer`."""
    rates = [(getattr(config.model, key), getattr(source.layer, key)) for key in DROPOUT_KEYS]
    # A family may have more rates than these two, which stay as they are unless the run asks for others.
    described = source.with_dropout(*(None if ours == theirs else ours for ours, theirs in rates))
    size = max(source.vocab_size, tokenizer.vocab_size if tokenizer else 0)
    # Without a padding token in its config, transformers' classifier of a decoder takes no batch.
    pad = tokenizer.special.pad if tokenizer and source.pad_token_id is None else source.pad_token_id
    return replace(described.with_length(config.data.seq_length), vocab_size=size, pad_token_id=pad)


def take_weights(
    source: Pretrained, described: EncoderConfig, report: Callable[[str], None], keep_head: bool = True
) -> tuple[Any, dict[str, Tensor]]:
    """Returns the model, and the weights that the run does not train and hands on as they are."""
    with _about():
        model, imported = source.build(described, keep_head)
    for notice in notices(imported, source.name):
        report(notice)
    return model, imported.carried


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the CPU's generator. Models are initialized there, so that a seed gives the same one on every device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
