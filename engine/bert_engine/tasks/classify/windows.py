"""Reads a long text whole, in overlapping windows whose logits are pooled."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from bert_engine.data.batches import BatchShape, Padded
from bert_engine.data.examples.examples import Examples, Ragged, runs
from bert_engine.data.examples.framing import Framer
from bert_engine.support.errors import UserError

MAX_CHARACTERS = 500_000  # of a text, all of whose windows are in one batch
_MOST_OVERLAP = 64  # tokens


def in_windows(framer: Framer, columns: Sequence[Sequence[str]]) -> Examples:
    """Returns an example for each row, with a sequence for each window.

    Of a pair, the longer text is split. The other is in every window, and takes at most half of it.
    """
    if huge := next((text for column in columns for text in column if len(text) > MAX_CHARACTERS), None):
        raise UserError(
            f"task.long_texts=windows takes texts of up to {MAX_CHARACTERS:,} characters, and the one that begins "
            f"{huge[:40]!r} has {len(huge):,}; split it, or set task.long_texts=cut"
        )
    texts, room = [framer.encode(column) for column in columns], framer.room(len(columns))
    lengths = np.stack([text.lengths for text in texts])
    is_split = np.arange(len(texts))[:, None] == lengths.argmax(0)
    longest, other = lengths.max(0), (lengths * ~is_split).sum(0)
    beside = np.minimum(other, room // 2)
    width = np.minimum(longest, room - beside)
    counts = 1 - (width - longest) // np.maximum(width - np.minimum(width // 4, _MOST_OVERLAP), 1)
    rows = np.repeat(np.arange(len(counts)), counts)
    starts = runs(0, counts) * (longest - width)[rows] // np.maximum(counts - 1, 1)[rows]
    pieces = []
    for text, split in zip(texts, is_split[:, rows], strict=True):
        kept = np.where(split, width[rows], beside[rows])
        pieces.append(Ragged.cut(text.values[runs(text.offsets[rows] + starts * split, kept)], kept))
    windows = framer.frame(*pieces)
    return Examples({name: column.grouped(counts) for name, column in windows.items()}, cut=Ragged.cut(beside < other))


def owners(examples: Examples, shape: BatchShape) -> Padded:
    """Returns the row of each sequence's result. Filler has the last, which is no example's if there is filler."""
    return Padded(examples["lengths"].owners, shape.sequences, shape.sequences - 1)


def pooled(logits: Tensor, rows: Tensor, by_mean: bool) -> Tensor:
    """A class has its highest logit in any window, so that one passage can decide it. A number is their mean."""
    index = rows[:, None].expand_as(logits)
    return logits.new_zeros(logits.shape).scatter_reduce(
        0, index, logits, "mean" if by_mean else "amax", include_self=False
    )
