"""Embedding lookups and their sum in one kernel, with a gradient that repeats bit for bit."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from engine.native import extension
from engine.ops import loans


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: list[Tensor], *tables: Tensor) -> Tensor:
        ctx.save_for_backward(*ids, *tables)
        # Not the lent copies: a lookup reads so few rows that rounding only the sum costs nothing.
        return extension().embedding_forward(
            [table.contiguous() for table in tables], ids, loans.compute_dtype(tables[0])
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        ids, tables = saved[: len(wanted)], saved[len(wanted) :]
        sums, returned = loans.gradient_sums(tables, wanted)
        extension().embedding_backward(d_output, list(compress(ids, wanted)), list(compress(sums, wanted)))
        return None, *returned


def embedding_sum(tables: Sequence[Tensor], ids: Sequence[Tensor]) -> Tensor:
    """`tables[0][ids[0]] + tables[1][ids[1]] + ...` as [tokens, columns], for up to three tables.

    An id outside its table is an error on the CPU. A GPU is not waited for, so there it gives a row of NaN.
    """
    return _Embedding.apply([one.contiguous() for one in ids], *tables)
