"""How many rows a ModernBERT takes at a time, unless the config says."""

import math

import torch

from bert_engine.config.run import RunConfig

_TOKENS_ON_A_CPU, _MOST_TOKENS = 2048, 32768  # More are no faster.
_BYTES_A_VALUE = 40  # what a layer keeps for backward in half precision, for each value of its input
_SHARE_OF_MEMORY = 0.5


def with_micro_batch(config: RunConfig) -> RunConfig:
    """BERT's default of 32 rows would take a ModernBERT some 30 GB on a CPU, and far more at its longest."""
    if config.model.family != "modernbert" or "micro_batch_size" in config.train.model_fields_set:
        return config
    return config.updated({"train.micro_batch_size": max(1, _tokens_that_fit(config) // config.data.seq_length)})


def _tokens_that_fit(config: RunConfig) -> int:
    if not config.engine.device.startswith("cuda"):
        return _TOKENS_ON_A_CPU
    model, memory = config.model, torch.cuda.get_device_properties(config.engine.device).total_memory
    fitting = _SHARE_OF_MEMORY * memory / (_BYTES_A_VALUE * model.hidden_size * model.num_hidden_layers)
    return min(_MOST_TOKENS, 2 ** int(math.log2(fitting)))
