"""The model that a run starts from: a new one, or that of `model.init_from`."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.data.files import name_some
from engine.data.tokenizers import Tokenizer, load_tokenizer
from engine.errors import UserError
from engine.layer.config import TransformerConfig
from engine.models.bert import Bert, BertConfig
from engine.models.hf_weights import load_hugging_face
from engine.models.keys import takes_next_sentence
from engine.models.pretrained import Pretrained
from engine.training.config import C, RunConfig

_DROPOUTS = ("attn_dropout_ratio", "hidden_dropout_ratio")
_LAYER_KEYS = (
    *("hidden_size", "heads", "intermediate_size", "activation", "pre_layer_norm"),
    *("layer_norm_eps", "initializer_range", *_DROPOUTS),
)
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")


@contextmanager
def _about_init_from() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"model.init_from: {error}") from None


def find_source(name: str) -> Pretrained:
    with _about_init_from():
        return Pretrained.find(name)


def digest_weights(source: Pretrained) -> str:
    digest = hashlib.sha256()
    with _about_init_from():
        for path in source.weight_files():
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
    return digest.hexdigest()


def with_architecture(config: C, source: BertConfig | None) -> C:
    """`config` with every size of the model spelled out. What was given must agree with `source`, but for dropout."""
    model = config.model
    if source is None:
        return config.updated({"model.intermediate_size": model.intermediate_size or 4 * model.hidden_size})

    theirs: dict[str, Any] = {key: getattr(source.layer, key) for key in _LAYER_KEYS}
    theirs |= {"num_hidden_layers": source.num_hidden_layers, "max_position_embeddings": source.max_position_embeddings}
    given = {key: getattr(model, key) for key in theirs.keys() & model.model_fields_set}
    dropouts = {key: given.pop(key) for key in _DROPOUTS if key in given}
    if given.get("max_position_embeddings") == source.max_length:  # RoBERTa's table of 514 holds 512 positions.
        del given["max_position_embeddings"]
    conflicts = [
        f"model.{key} is {given[key]}, but {model.init_from} has {value}"
        for key, value in theirs.items()
        if given.get(key) not in (None, value)
    ]
    if conflicts:
        raise UserError(f"{'; '.join(conflicts)}. The architecture comes from model.init_from: leave such keys out")
    if model.next_sentence and not takes_next_sentence(source):
        raise UserError(f"model.next_sentence needs a BERT with two token types, which {model.init_from} is not")
    length = config.data.seq_length
    if length > source.max_length and "seq_length" in config.data.model_fields_set:
        raise UserError(f"data.seq_length ({length}) must be at most {source.max_length}, as {model.init_from} has it")
    changes = {f"model.{key}": value for key, value in (theirs | dropouts).items()}
    return config.updated({**changes, "data.seq_length": min(length, source.max_length)})


def check_tokenizer(config: RunConfig, source: Pretrained) -> None:
    """`data.tokenizer` may repeat the source's tokenizer, or supply the one that it was saved without."""
    given, name = config.data.tokenizer, config.model.init_from
    has_own = any((source.folder / file).is_file() for file in _TOKENIZER_FILES)
    if not has_own and not given:
        raise UserError(f"{name} has no {' or '.join(_TOKENIZER_FILES)}; name its tokenizer as data.tokenizer")
    tokenizer = load_tokenizer(given or source.folder)
    if given and has_own and tokenizer.fingerprint != load_tokenizer(source.folder).fingerprint:
        raise UserError(f"data.tokenizer ({given}) is not the tokenizer of model.init_from ({name}); leave it out")
    if tokenizer.vocab_size > source.config.vocab_size:
        raise UserError(
            f"data.tokenizer: {given or name} has {tokenizer.vocab_size} tokens, "
            f"but the model has embeddings for {source.config.vocab_size}"
        )


def _layer_config(config: RunConfig) -> TransformerConfig:
    return TransformerConfig(**{key: getattr(config.model, key) for key in _LAYER_KEYS})


def from_scratch(config: RunConfig, tokenizer: Tokenizer) -> BertConfig:
    return BertConfig(
        layer=_layer_config(config),
        num_hidden_layers=config.model.num_hidden_layers,
        vocab_size=tokenizer.vocab_size,
        max_position_embeddings=config.model.max_position_embeddings,
        pad_token_id=tokenizer.special.pad,
        position_init=config.model.position_init,
        next_sentence=config.model.next_sentence,
    )


def continued(config: RunConfig, source: BertConfig) -> BertConfig:
    """`source` with the run's dropout and heads."""
    return replace(source, layer=_layer_config(config), next_sentence=config.model.next_sentence)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A model is drawn on the CPU, so that a seed gives the same one on every device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def take_weights(model: Bert, source: Pretrained, report: Callable[[str], None]) -> dict[str, Tensor]:
    """Returns the weights that the run does not train, and hands on as they are."""
    with _about_init_from():
        imported = load_hugging_face(model, source.read_weights(), source.name)
    for head in imported.new_heads:
        report(f"{source.name} has no {head}, so the run starts with a new one")
    if imported.dropped:
        report(f"Left out, as no part of pretraining: {name_some(imported.dropped)}")
    return imported.carried
