"""The relative position table of disentangled attention, projected as the layer projects its tokens."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bert_engine.layer.adapters import Adapter
from bert_engine.layer.config import TransformerConfig
from bert_engine.layer.parameters import Weights
from bert_engine.native import extension
from bert_engine.ops.dense import linear

_FIRST_BLOCKS = {"qkv": 0, "query": 0, "key": 1}  # The table has no use for values.


def check_table(config: TransformerConfig, table: Tensor | None) -> None:
    if config.max_relative_positions is None:
        if table is not None:
            raise ValueError("relative_embeddings need a layer with max_relative_positions")
        return
    shape = [config.relative_rows, config.hidden_size]
    if not isinstance(table, Tensor):
        raise TypeError(f"this layer needs relative_embeddings, a tensor of {shape}; got {type(table).__name__}")
    if list(table.shape) != shape:
        raise ValueError(f"relative_embeddings must be {shape}; got {list(table.shape)}")


def dropped(table: Tensor, rate: float, key: Tensor | None) -> Tensor:
    """Applies the table's dropout, which each layer draws anew. A `key` of None turns it off."""
    if key is None or not rate:
        return table
    return F.dropout(table, rate) if torch.compiler.is_compiling() else extension().dropout(table, rate, key)


def projected(table: Tensor, parameters: Weights, adapters: Sequence[Adapter], training: bool) -> Tensor:
    """Returns the table's own QKV, adapters included. Nothing reads its V."""
    weight, bias = parameters[0], parameters[1]
    if isinstance(weight, tuple):
        biases = bias if isinstance(bias, tuple) else (None, None) if bias is None else bias.chunk(3)
        query, key = (linear(table, weight[block], biases[block]) for block in range(2))
        qkv = torch.cat([query, key, key.detach()], 1)
    else:
        assert weight is not None
        qkv = linear(table, weight, torch.cat(bias) if isinstance(bias, tuple) else bias)
    width = qkv.shape[1] // 3
    for target, a, b, scale, rate in adapters:
        if target in _FIRST_BLOCKS:
            low = F.linear(F.dropout(table, rate, training).to(qkv.dtype), a.to(qkv.dtype))
            first = _FIRST_BLOCKS[target] * width
            qkv = qkv.add(F.pad(F.linear(low, b.to(qkv.dtype)), (first, 3 * width - first - len(b))), alpha=scale)
    return qkv
