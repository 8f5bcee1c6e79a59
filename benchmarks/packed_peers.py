"""The baseline for fine-tuning on short texts, as an expert writes it in PyTorch: packed, and compiled layer by layer.

Every batch has the same lengths and attention has no dropout, both of which favour it.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from benchmarks import masked_lm, modern_peers
from benchmarks.peers import DROPOUT
from benchmarks.timing import Step


class Packed(NamedTuple):
    ids: Tensor
    positions: Tensor
    cu_seqlens: Tensor
    longest: int

    @classmethod
    def random(cls, lengths: list[int]) -> "Packed":
        positions = torch.cat([torch.arange(length) for length in lengths])
        cu_seqlens = torch.tensor([0, *lengths]).cumsum(0).int()
        return cls(torch.randint(1000, 30000, positions.shape), positions, cu_seqlens, max(lengths))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return varlen_attn(q, k, v, self.cu_seqlens, self.cu_seqlens, self.longest, self.longest)  # type: ignore[return-value]


class BertLayer(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)
        self.norm1, self.norm2 = nn.LayerNorm(hidden, 1e-12), nn.LayerNorm(hidden, 1e-12)

    def forward(self, x: Tensor, batch: Packed) -> Tensor:
        attended = batch.attend(*self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(1))
        x = self.norm1(x + F.dropout(self.out(attended.flatten(1)), DROPOUT, self.training))
        return self.norm2(x + F.dropout(self.down(F.gelu(self.up(x))), DROPOUT, self.training))


class BertClassifier(nn.Module):
    def __init__(self, config: Any, classes: int) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.word, self.position = nn.Embedding(config.vocab_size, hidden), nn.Embedding(512, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.layers = nn.ModuleList(BertLayer(hidden, heads) for _ in range(config.num_hidden_layers))
        self.head = nn.Sequential(nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, classes))

    def forward(self, batch: Packed) -> Tensor:
        x = self.norm(self.word(batch.ids) + self.position(batch.positions))
        for layer in self.layers:
            x = layer(x, batch)
        return self.head(x[batch.cu_seqlens[:-1]])


class ModernBertClassifier(nn.Module):
    """It has no window, since no text is longer than one."""

    def __init__(self, config: Any, classes: int) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        size = modern_peers.Size(hidden, config.intermediate_size, config.num_hidden_layers, heads)
        self.word, self.norm = nn.Embedding(config.vocab_size, hidden), nn.LayerNorm(hidden, bias=False)
        self.layers = nn.ModuleList(modern_peers.TunedLayer(size) for _ in range(size.layers))
        last, in_head = (nn.LayerNorm(hidden, bias=False) for _ in range(2))
        self.head = nn.Sequential(
            last, nn.Linear(hidden, hidden, False), nn.GELU(), in_head, nn.Linear(hidden, classes)
        )
        pairs = hidden // heads // 2
        self.frequencies = 10_000 ** (-torch.arange(pairs) / pairs)

    def forward(self, batch: Packed) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return batch.attend(q.squeeze(0), k.squeeze(0), v.squeeze(0)).unsqueeze(0)

        angles = batch.positions[:, None, None] * self.frequencies
        x, cos, sin = self.norm(self.word(batch.ids)).unsqueeze(0), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin, attend)
        return self.head(x.squeeze(0)[batch.cu_seqlens[:-1]])


def training_step(config: Any, lengths: list[int], classes: int) -> Step:
    """Returns a step in a CUDA graph, with clipping and fused AdamW, for a config of transformers'."""
    torch.compiler.reset()
    with torch.device("cuda"):
        model = (ModernBertClassifier if config.model_type == "modernbert" else BertClassifier)(config, classes)
        batch, labels = Packed.random(lengths), torch.randint(classes, (len(lengths),))
    for layer in model.layers:
        layer.compile(dynamic=False)
    return masked_lm.torch_step(model, lambda: F.cross_entropy(model(batch), labels), on_gpu=True, capturable=True)
