"""Lays each example's documents out as a row of a matrix, for the losses over lists.

Which losses a run has is told by its examples, which a resumed run takes from its cache: for each there is a column
`by_NAME`, which says whether an example is learned by it.
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from torch import Tensor

from bert_engine.data.batches import IGNORED, BatchShape, Padded
from bert_engine.data.examples.examples import Ragged, runs
from bert_engine.losses.lists import Targets


class Tensors(Protocol):
    """A `PackedBatch`, or a dict."""

    def __contains__(self, name: str, /) -> bool: ...
    def __getitem__(self, name: str, /) -> Tensor: ...


def loss_column(loss: str) -> str:
    return f"by_{loss}"


def list_tensors(examples: Mapping[str, Ragged], shape: BatchShape, skipped: int) -> dict[str, Padded]:
    """`members` index the sequences of each example but for its first `skipped`. All must be of one data set."""
    counts = examples["labels"].lengths
    width = max(int(counts.max()), shape.sequences // shape.examples - skipped)  # It must follow from a graph's shape.
    places = examples["labels"].owners, runs(0, counts)

    def laid_out(values: np.ndarray, fill: float) -> Padded:
        matrix = np.full((len(counts), width), fill, values.dtype)
        matrix[places] = values
        return Padded(matrix, shape.examples, fill)

    return {
        "members": laid_out(runs(examples["lengths"].offsets[:-1] + skipped, counts), IGNORED),
        **{name: laid_out(examples[name].values, np.nan) for name in ("labels", "scores")},
        **{
            name: Padded(column.values[:1].astype(np.float32), 1)
            for name, column in sorted(examples.items())
            if name.startswith(loss_column(""))
        },
    }


def targets_of(tensors: Tensors) -> Targets:
    return Targets(tensors["members"] != IGNORED, tensors["labels"], tensors["scores"])


def of_members(outputs: Tensor, members: Tensor) -> Tensor:
    """Returns [examples, documents, width]. Its backward repeats, since only zeros are added to a row twice."""
    return outputs.index_select(0, members.clamp(min=0).flatten()).unflatten(0, members.shape)
