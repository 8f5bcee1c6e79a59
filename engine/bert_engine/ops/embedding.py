"""Embedding lookups and their sum in one kernel, with a gradient that repeats bit for bit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bert_engine.native import extension
from bert_engine.ops import amp


def embedding_sum(tables: Sequence[Tensor], ids: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """`tables[0][ids[0]] + tables[1][ids[1]] + ...` as [tokens, columns], for up to three tables.

    An id outside its table is an error on the CPU. A GPU is not waited for, so there it gives a row of NaN.
    """
    # Not the half-precision copies: a lookup reads so few rows that rounding only the sum costs nothing.
    return extension().embedding(tables, ids, dtype or amp.compute_dtype(tables[0]), amp.destinations_of(tables))
