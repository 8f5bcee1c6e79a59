"""How many rows a model takes at a time, where the usual number would not fit in memory."""

import math

import numpy as np
import torch

from bert_engine.config.run import RunConfig
from bert_engine.data.examples.examples import Examples
from bert_engine.models.config import EncoderConfig
from bert_engine.models.families import family_of

_TOKENS_ON_A_CPU, _MOST_TOKENS = 2048, 32768  # More are no faster.
_BYTES_A_VALUE = 40  # what a layer keeps for backward in half precision, for each value of its input
_SHARE_OF_MEMORY = 0.5
_BYTES_ON_A_CPU = 2 << 30  # for what the layers keep, in fp32


def with_micro_batch(config: RunConfig) -> RunConfig:
    """BERT's default of 32 rows would take a ModernBERT some 30 GB on a CPU, and far more at its longest."""
    if config.model.family != "modernbert" or "micro_batch_size" in config.train.model_fields_set:
        return config
    return config.updated({"train.micro_batch_size": max(1, _tokens_that_fit(config) // config.data.seq_length)})


def _tokens_that_fit(config: RunConfig) -> int:
    if not config.engine.device.startswith("cuda"):
        return _TOKENS_ON_A_CPU
    return min(_MOST_TOKENS, 2 ** int(math.log2(_room_in_tokens(config))))


def within_memory(config: RunConfig, train: Examples) -> RunConfig:
    """Lowers `train.micro_batch_size` for rows of many documents, each of which takes the memory of many rows."""
    if "texts" not in train or train["texts"].lengths.max() <= 2 or config.engine.gradient_checkpointing:
        return config
    fitting = max(1, int(_room_in_tokens(config) / np.quantile(train["ids"].lengths, 0.9)))
    if fitting >= min(config.train.micro_batch_size, config.train.batch_size):
        return config
    return config.updated({"train.micro_batch_size": fitting})


def with_decoders_micro_batch(config: RunConfig, model: EncoderConfig, train: Examples) -> RunConfig:
    """A 0.6B decoder keeps over 1 MB for each token, so it takes no more examples than fit if they are the longest."""
    if not family_of(model).causal or config.engine.gradient_checkpointing:
        return config
    layer, (q, k, v) = model.layer, model.layer.attention.widths
    kept_values = 6 * layer.hidden_size + 3 * q + 2 * k + v + 2 * layer.intermediate_size
    room = _room_in_tokens(config, 2 * kept_values * model.num_hidden_layers)
    longest_first = np.sort(train["ids"].lengths)[::-1][: min(config.train.micro_batch_size, config.train.batch_size)]
    fitting = max(1, int((longest_first.cumsum() <= room).sum()))
    return config.updated({"train.micro_batch_size": fitting}) if fitting < len(longest_first) else config


def _room_in_tokens(config: RunConfig, bytes_a_token: int | None = None) -> float:
    model, device = config.model, config.engine.device
    a_token = bytes_a_token or _BYTES_A_VALUE * model.hidden_size * model.num_hidden_layers
    if not device.startswith("cuda"):
        return _BYTES_ON_A_CPU / (2 * a_token)
    return _SHARE_OF_MEMORY * torch.cuda.get_device_properties(device).total_memory / a_token
