"""Settles the keys under `model`, from their family's defaults or from the model of `model.init_from`."""

from typing import Any

from bert_engine.config.run import DROPOUT_KEYS, ROTARY_KEYS, C
from bert_engine.models.config import EncoderConfig
from bert_engine.models.keys import DEFAULTS, config_from_keys, keys_of, takes_next_sentence
from bert_engine.support.errors import UserError


def with_architecture(config: C, source: EncoderConfig | None, usual_length: int | None = None) -> C:
    """`config` with every size spelled out. `usual_length` is the source's, where it has one, for `data.seq_length`."""
    return _of_source(config, source, usual_length) if source else _of_family(config)


def _given(config: C) -> dict[str, Any]:
    return config.model.model_dump(exclude_unset=True, exclude_none=True)


def _of_family(config: C) -> C:
    keys = keys_of(config_from_keys(_given(config), vocab_size=config.data.vocab_size, special_ids={"pad": 0}))
    # What was asked for stays, also where a small model shows no sign of it, as one layer shows no `global_every`.
    asked = {key: value for key, value in DEFAULTS[config.model.family].items() if value is not None} | _given(config)
    return config.updated({"model": keys | asked})


def _of_source(config: C, source: EncoderConfig, usual_length: int | None) -> C:
    """What was given must agree with the source, but for dropout and a longer `data.seq_length`."""
    model, length = config.model, config.data.seq_length
    if "seq_length" not in config.data.model_fields_set:
        length = min(usual_length or length, source.max_length)
    if model.lora and length > source.max_length and source.has_position_table:
        raise UserError(
            f"data.seq_length ({length}) must be at most {source.max_length} with model.lora, which would leave the "
            f"positions that {model.init_from} lacks untrained"
        )
    grown = source.with_length(length)
    theirs, given = dict.fromkeys(ROTARY_KEYS) | keys_of(grown), _given(config)
    dropouts = {key: given.pop(key) for key in DROPOUT_KEYS if key in given}
    if given.get("max_position_embeddings") == grown.max_length:  # RoBERTa's table of 514 holds 512 positions.
        del given["max_position_embeddings"]
    conflicts = [
        f"model.{key} is {given[key]}, but {model.init_from} has {'none' if value is None else value}"
        for key, value in theirs.items()
        if given.get(key, value) != value
    ]
    if conflicts:
        raise UserError(f"{'; '.join(conflicts)}. The architecture comes from model.init_from: leave such keys out")
    if model.next_sentence and not takes_next_sentence(source):
        raise UserError(f"model.next_sentence needs a BERT with two token types, which {model.init_from} is not")
    return config.updated({"model": theirs | dropouts, "data.seq_length": length})
