"""The baselines: BERT as an expert writes it in PyTorch, Hugging Face's layer, and DeepSpeed's kernels."""

import importlib
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.timing import Step

DROPOUT = 0.1
HEAD_SIZE = 64
VOCABULARY = 30522


class TunedLayer(nn.Module):
    """Post-LN, with one QKV GEMM and scaled_dot_product_attention."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)
        self.norm1, self.norm2 = nn.LayerNorm(hidden, 1e-12), nn.LayerNorm(hidden, 1e-12)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, -1, HEAD_SIZE)).unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, mask, DROPOUT).transpose(1, 2).reshape(x.shape)
        x = self.norm1(x + F.dropout(self.out(attended), DROPOUT))
        return self.norm2(x + F.dropout(self.down(F.gelu(self.up(x))), DROPOUT))


class TunedBert(nn.Module):
    """With a padded vocabulary, and a tied head on the masked tokens alone."""

    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        padded = -(-VOCABULARY // 64) * 64
        self.word, self.position = nn.Embedding(padded, hidden), nn.Embedding(512, hidden)
        self.norm, self.head_norm, self.dense = nn.LayerNorm(hidden), nn.LayerNorm(hidden), nn.Linear(hidden, hidden)
        self.bias = nn.Parameter(torch.zeros(padded))
        self.layers = nn.ModuleList(TunedLayer(hidden) for _ in range(layers))
        nn.init.normal_(self.word.weight, std=0.02)

    def forward(self, ids: Tensor, masked: Tensor, labels: Tensor) -> Tensor:
        x = F.dropout(self.norm(self.word(ids) + self.position.weight[: ids.shape[1]]), DROPOUT)
        for layer in self.layers:
            x = layer(x)
        x = self.head_norm(F.gelu(self.dense(x.flatten(0, 1)[masked])))
        return F.cross_entropy(F.linear(x, self.word.weight, self.bias), labels)


def hugging_face_config(hidden: int, layers: int = 1) -> object:
    from transformers import BertConfig

    sizes = {"hidden_size": hidden, "num_attention_heads": hidden // HEAD_SIZE, "intermediate_size": 4 * hidden}
    return BertConfig(**sizes, num_hidden_layers=layers, attn_implementation="sdpa")


def hugging_face_layer(hidden: int) -> nn.Module:
    from transformers.models.bert.modeling_bert import BertLayer

    return BertLayer(hugging_face_config(hidden))


def forward_and_backward(forward: Callable[[Tensor], Tensor], module: nn.Module, x: Tensor) -> Step:
    inputs, d_output = [x, *module.parameters()], torch.randn_like(x)
    return lambda: torch.autograd.grad(forward(x), inputs, d_output)


_deepspeed_ids = itertools.count()


def deepspeed_layer(x: Tensor, keep: Tensor | None) -> Step | None:
    """DeepSpeed's extension in fp16, without its Python wrapper. None unless it is importable as `ds_transformer`."""
    try:
        native = importlib.import_module("ds_transformer")
    except ImportError:
        return None
    batch, seq, hidden = x.shape
    layer_id, x = next(_deepspeed_ids), x.detach().half()
    tuned = TunedLayer(hidden).to(x)
    parts = (tuned.qkv, tuned.out, tuned.norm1, tuned.up, tuned.down, tuned.norm2)
    weights = [parameter.detach() for part in parts for parameter in part.parameters()]
    mask = x.new_zeros(batch, 1, 1, seq) if keep is None else (~keep[:, None, None] * -10000).to(x)
    d_output = torch.randn_like(x)
    sizes = (batch, hidden, hidden // HEAD_SIZE, 4 * hidden)
    native.create_transformer_layer_fp16(layer_id, *sizes, DROPOUT, DROPOUT, 1e-12, 1, *[False] * 5, True)

    def step() -> object:
        saved = native.forward_fp16(layer_id, x, mask, *weights, True, *[False] * 4)
        return native.backward_fp16(layer_id, d_output, *saved, x, mask, *weights)

    return step
