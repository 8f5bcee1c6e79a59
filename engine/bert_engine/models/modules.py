"""The small modules around the layers."""

import torch
from torch import Tensor, nn

from bert_engine.layer.config import TransformerConfig
from bert_engine.models.config import EncoderConfig
from bert_engine.models.families import family_of
from bert_engine.models.families.family import Role
from bert_engine.ops.dense import linear
from bert_engine.ops.norm import layer_norm

_UNFUSED = {"tanh": torch.tanh, "sigmoid": torch.sigmoid}


class Norm(nn.Module):
    """Of the kind that the layers have."""

    def __init__(self, layer: TransformerConfig, width: int) -> None:
        super().__init__()
        self.is_rms, self.eps = layer.norm == "rms", layer.layer_norm_eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if layer.norm_bias and not self.is_rms else None

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps, rms=self.is_rms, dtype=dtype)


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    @classmethod
    def initialized(cls, config: EncoderConfig, outputs: int, role: Role, bias: bool = True) -> "Dense":
        """One that reads the hidden states, with the initial weights of their family."""
        dense = cls(config.layer.hidden_size, outputs, bias)
        family_of(config).initialize(dense.weight.detach(), role, config)
        return dense

    def forward(self, x: Tensor, activation: str | None = None) -> Tensor:
        if activation in _UNFUSED:
            return _UNFUSED[activation](linear(x, self.weight, self.bias))
        return linear(x, self.weight, self.bias, activation)

    def half_precision_parameters(self) -> list[nn.Parameter]:
        return list(self.parameters())
