"""The dense and gated ops as functions. All take any leading dimensions, and a bias may be None."""

from torch import Tensor

from bert_engine.ops.chain import require_tensors, run
from bert_engine.ops.chain_calls import ChainInputs


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(F.linear(input, weight, bias))`. A gated activation takes its gate from the first half."""
    require_tensors(input=input, weight=weight, bias=bias)
    return run(ChainInputs(input, None, weight, bias), activation)


def feed_forward(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None, activation: str
) -> Tensor:
    require_tensors(input=input, weight1=weight1, bias1=bias1, weight2=weight2, bias2=bias2)
    return run(ChainInputs(input, None, weight1, bias1, weight2, bias2), activation)


def fused_dense_function(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear(input, weight, bias)`."""
    return linear(input, weight, bias)


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    """`F.linear(input, weight)`."""
    return linear(input, weight)


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> Tensor:
    """Linear, GELU in its tanh form, linear."""
    return feed_forward(input, weight1, bias1, weight2, bias2, "gelu_tanh")


def _gated_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    require_tensors(x=x, y=y, weight=weight, bias=bias)
    return run(ChainInputs(x, y, None, None, weight, bias), activation)


def glu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear(sigmoid(x) * y, weight, bias)`. Backward recomputes the product from `x` and `y`."""
    return _gated_linear(x, y, weight, bias, "glu")


def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`glu_linear` with SiLU in the sigmoid's place."""
    return _gated_linear(x, y, weight, bias, "swiglu")


def geglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`glu_linear` with the exact GELU in the sigmoid's place."""
    return _gated_linear(x, y, weight, bias, "geglu")
