"""The heads' losses on a batch, and their means over the validation text."""

import functools

import torch
from torch import Tensor, nn

from bert_engine.data.batches import Batch, Batches
from bert_engine.layer.packing import trust
from bert_engine.models.heads.masked_lm import BertOutput
from bert_engine.training.steps import Validator


def run_model(model: nn.Module, batch: Batch) -> BertOutput:
    return model(
        batch.input_ids,
        batch.masked_positions,
        batch.labels,
        position_ids=batch.position_ids,
        token_type_ids=batch.token_type_ids,
        cu_seqlens=trust(batch.cu_seqlens),
        max_seqlen=batch.max_seqlen,
        piece_starts=batch.piece_starts,
        next_sentence_labels=batch.next_sentence_labels,
    )


def score(validator: Validator, valid: Batches) -> dict[str, float]:
    """`valid_loss` is the masked-LM loss alone."""
    own = [sums.tolist() for sums in validator.map(_sums, valid.batch_size, functools.partial(valid.batch, 0))]
    total = torch.tensor([sums for part in validator.world.gather(own) for sums in part], dtype=torch.float64).sum(0)
    means = (total[:, :2] / total[:, 2:].clamp(min=1)).tolist()
    return {
        f"valid_{head}{name}": mean
        for head, pair in zip(("", "next_sentence_"), means, strict=False)
        for name, mean in zip(("loss", "accuracy"), pair, strict=True)
    }


def _sums(model: nn.Module, batch: Batch) -> Tensor:
    """[heads, 3]: the summed loss, the right guesses and the labels."""
    output = run_model(model, batch)
    heads = filter(None, (output.masked_lm, output.next_sentence))
    return torch.stack([torch.stack([head.loss * head.labelled, head.correct, head.labelled]) for head in heads])
