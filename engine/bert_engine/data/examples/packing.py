"""Packs examples on the host into batches of one of a few sizes, so that a few CUDA graphs serve a whole run."""

from collections.abc import Mapping

import numpy as np

from bert_engine.data.batches.packed import BatchShape, PackedBatch, Padded
from bert_engine.data.examples.examples import Examples, offsets_of, runs

_TILE = 128  # tokens: a GEMM takes as long for fewer rows
_SIZES_A_DOUBLING = 8


def round_up(tokens: int) -> int:
    """By less than a tile, or less than an eighth."""
    step = max(_TILE, (1 << tokens.bit_length()) // (2 * _SIZES_A_DOUBLING))
    return -(-tokens // step) * step


def exact_shape(examples: Examples) -> BatchShape:
    lengths = examples["lengths"].values
    return BatchShape(examples.count, len(lengths), examples.tokens, int(lengths.max()))


class Buckets:
    """The shapes for micro-batches of up to `most` of these examples. They differ in their tokens alone."""

    def __init__(self, examples: Examples, most: int, limit: int) -> None:
        self._examples, self._sequences = most, most * int(examples["lengths"].lengths.max())
        self._longest = min(round_up(exact_shape(examples).longest), limit)

    def __call__(self, examples: Examples) -> BatchShape:
        tokens = round_up(examples.tokens)
        fillers = -(-max(_TILE, tokens // _SIZES_A_DOUBLING) // self._longest)
        return BatchShape(self._examples, self._sequences + fillers, tokens, self._longest)


def pack(examples: Examples, shape: BatchShape, own: Mapping[str, Padded], pad: int) -> PackedBatch:
    """The tokens that `shape` has to spare go to filler sequences, which follow the real ones."""
    real = examples["lengths"].values
    spare = shape.tokens - examples.tokens - shape.longest * np.arange(shape.sequences - len(real))
    lengths = np.concatenate([real, spare.clip(0, shape.longest)])
    tensors = {
        "input_ids": Padded(examples["ids"].values.astype(np.int64), shape.tokens, pad),
        "token_type_ids": Padded(examples["types"].values.astype(np.int64), shape.tokens, 0),
        "position_ids": Padded(runs(0, lengths), shape.tokens),
        "cu_seqlens": Padded(offsets_of(lengths).astype(np.int32), shape.sequences + 1),
        **own,
    }
    return PackedBatch.of(tensors, shape, examples.tokens)
