"""The layer's norm kernel on its own, for embeddings and heads."""

import torch
from torch import Tensor

from bert_engine.native import extension
from bert_engine.ops.amp import destinations_of


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, rms: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """Over the last dimension, with fp32 statistics, in `dtype` or else the type of `x`. The parameters may be fp32."""
    dtype = dtype or x.dtype
    if x.dtype != dtype and x.dtype != torch.float32:
        x = x.float()
    return extension().norm(x, weight, bias, eps, not rms, dtype, destinations_of([weight, bias]))
