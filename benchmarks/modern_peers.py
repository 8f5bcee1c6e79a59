"""The baseline for ModernBERT, as an expert writes it in PyTorch. Attention takes [batch, seq, heads, head_size]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

VOCABULARY, WINDOW, GLOBAL_EVERY = 50368, 64, 3
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Size(NamedTuple):
    hidden: int
    intermediate: int
    layers: int
    heads: int


def everywhere(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def flex_window(length: int, window: int = WINDOW) -> Attend:
    blocks = create_block_mask(lambda _, __, query, key: (query - key).abs() <= window, None, None, length, length)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = flex_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), block_mask=blocks)
        return output.transpose(1, 2)

    return attend


def flash_window(batch: int, length: int, window: int = WINDOW) -> Attend:
    starts = torch.arange(0, batch * length + 1, length, dtype=torch.int32)

    def attend(*parts: Tensor) -> Tensor:
        q, k, v = (part.flatten(0, 1) for part in parts)
        output = varlen_attn(q, k, v, starts, starts, length, length, window_size=(window, window))
        return output.unflatten(0, (batch, length))  # type: ignore[union-attr]

    return attend


class TunedLayer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        hidden, inner, _, self.heads = size
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden, False), nn.Linear(hidden, hidden, False)
        self.up, self.down = nn.Linear(hidden, 2 * inner, False), nn.Linear(inner, hidden, False)
        self.norm1, self.norm2 = nn.LayerNorm(hidden, bias=False), nn.LayerNorm(hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        def rotated(part: Tensor) -> Tensor:
            a, b = part.float().chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(part.dtype)

        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.out(attend(rotated(q), rotated(k), v).flatten(2))
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.gelu(gate) * value)


class TunedModernBert(nn.Module):
    """Compiled layer by layer, with a tied head on the masked tokens alone. The residual stream is fp32, as under
    autocast in transformers. `local` is the attention of the layers that have a window."""

    def __init__(self, size: Size, length: int, local: Attend, vocabulary: int = VOCABULARY) -> None:
        super().__init__()
        self.word, self.dense = nn.Embedding(vocabulary, size.hidden), nn.Linear(size.hidden, size.hidden, False)
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        self.first, self.last, self.head_norm = (nn.LayerNorm(size.hidden, bias=False) for _ in range(3))
        self.layers = nn.ModuleList(TunedLayer(size) for _ in range(size.layers))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                writes = name.split(".")[-2] in ("out", "down", "dense")
                nn.init.normal_(weight, std=0.02 / (2 * size.layers) ** 0.5 if writes else 0.02)
        self.kinds, pairs = [], size.hidden // size.heads // 2
        for theta, attend in [(160_000, everywhere), (10_000, local)]:
            angles = (torch.arange(length)[:, None] * theta ** (-torch.arange(pairs) / pairs))[:, None]
            self.kinds.append((angles.cos(), angles.sin(), attend))
        for layer in self.layers:
            layer.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def head(self, x: Tensor, masked: Tensor, labels: Tensor) -> Tensor:
        x = self.head_norm(F.gelu(self.dense(self.last(x.flatten(0, 1)[masked]))))
        return F.cross_entropy(F.linear(x, self.word.weight, self.bias), labels)

    def forward(self, ids: Tensor, masked: Tensor, labels: Tensor) -> Tensor:
        x = self.first(self.word(ids))
        for number, layer in enumerate(self.layers):
            x = layer(x, *self.kinds[number % GLOBAL_EVERY != 0])
        return self.head(x, masked, labels)
