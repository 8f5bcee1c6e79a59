"""The dense ops as modules, with the names and parameters of Apex's and xFormers'."""

import enum
import math

import torch
from torch import Tensor, nn

from bert_engine.native import extension
from bert_engine.ops.dense import feed_forward, linear

_GELUS = {"tanh": "gelu_tanh", "none": "gelu"}


class Activation(str, enum.Enum):
    """Names for `FusedLinear`'s activations. It takes the strings too."""

    ReLU = "relu"
    GeLU = "gelu"
    GeLUTanh = "gelu_tanh"
    SiLU = "silu"
    LeakyReLU = "leaky_relu"
    SquaredReLU = "squared_relu"
    StarReLU = "star_relu"
    SmeLU = "smelu"


def _activation_name(activation: Activation | str | None) -> str | None:
    name = activation.value if isinstance(activation, enum.Enum) else activation
    if name is not None:
        valid = [row for row in extension().activation_names() if not extension().is_gated(row)]
        if name not in valid:
            raise ValueError(f"activation must be None or one of {', '.join(valid)}; got {activation!r}")
    return name


def _parameters(in_features: int, out_features: int, bias: bool) -> tuple[nn.Parameter, nn.Parameter | None]:
    for size in (in_features, out_features):
        if size < 0:
            raise ValueError(f"a number of features must be 0 or more; got {size}")
    return nn.Parameter(torch.empty(out_features, in_features)), nn.Parameter(
        torch.empty(out_features)
    ) if bias else None


def _initialize(weight: Tensor, bias: Tensor | None) -> None:
    """Draws what `nn.Linear` draws from the same seed."""
    nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
    if bias is not None:
        bound = 1 / math.sqrt(weight.shape[1]) if weight.shape[1] else 0
        nn.init.uniform_(bias, -bound, bound)


class _Dense(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = _parameters(in_features, out_features, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialize(self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class FusedDense(_Dense):
    """A linear layer."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FusedLinear(_Dense):
    """A linear layer and its activation."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = False, activation: Activation | str | None = None
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.activation = _activation_name(activation)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class FusedDenseGeluDense(nn.Module):
    """Linear, GELU, linear. `approximate` is "tanh", as in Apex, or "none" for the exact GELU."""

    def __init__(
        self,
        in_features: int,
        intermediate_features: int,
        out_features: int,
        bias: bool = True,
        *,
        approximate: str = "tanh",
    ) -> None:
        super().__init__()
        if approximate not in _GELUS:
            raise ValueError(f"approximate must be 'tanh' or 'none'; got {approximate!r}")
        self.in_features, self.out_features = in_features, out_features
        self.intermediate_features = intermediate_features
        self.approximate = approximate
        self.weight1, self.bias1 = _parameters(in_features, intermediate_features, bias)
        self.weight2, self.bias2 = _parameters(intermediate_features, out_features, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialize(self.weight1, self.bias1)
        _initialize(self.weight2, self.bias2)

    def forward(self, input: Tensor) -> Tensor:
        return feed_forward(input, self.weight1, self.bias1, self.weight2, self.bias2, _GELUS[self.approximate])

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, intermediate_features={self.intermediate_features}, "
            f"out_features={self.out_features}, bias={self.bias1 is not None}, approximate={self.approximate!r}"
        )
