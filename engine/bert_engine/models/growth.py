"""Makes a checkpoint's tables as large as a model needs them, for more words or longer sequences."""

import torch
from torch import Tensor

from bert_engine.models.config import EncoderConfig
from bert_engine.models.huggingface.hf_names import BY_WORD, names_of


def grow_tables(weights: dict[str, Tensor], saved: EncoderConfig, config: EncoderConfig) -> list[str]:
    """Changes `weights`, which are under transformers' names, and returns a notice for each kind of change."""
    names, notices = names_of(config), []

    def tables(ours: tuple[str, ...], rows: int) -> list[str]:
        """One of another size than its config.json says is left to be refused."""
        theirs = (names[name][0] for name in ours if name in names)
        return [name for name in theirs if name in weights and weights[name].shape[:1] == (rows,)]

    if config.has_position_table and config.max_length > saved.max_length:
        for name in tables(("positions",), saved.max_position_embeddings):
            weights[name] = _repeated(weights[name], config)
        notices.append(
            f"The position table grows from {saved.max_length} to {config.max_length} positions; "
            "the added ones start as copies of the others, and need training"
        )
    if (added := config.vocab_size - saved.vocab_size) > 0:
        for name in tables(BY_WORD, saved.vocab_size):
            table = weights[name].float()
            weights[name] = torch.cat([table, table.mean(0).expand(added, *table.shape[1:])])
        notices.append(
            f"The embeddings grow from {saved.vocab_size} to {config.vocab_size} tokens; "
            "the added ones start as the mean of the others, and need training"
        )
    return notices


def _repeated(table: Tensor, config: EncoderConfig) -> Tensor:
    """So neighbours among the added positions start as alike as the trained ones are."""
    before, trained = table[: config.first_position], table[config.first_position :]
    return torch.cat([before, trained[torch.arange(config.max_length) % len(trained)]])
