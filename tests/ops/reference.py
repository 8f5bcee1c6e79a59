"""The dense ops in plain PyTorch, and the comparison with them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import bert_engine
from bert_engine.ops.dense import feed_forward, linear
from tests.accuracy import GRADIENT_FACTOR, assert_as_accurate_as_torch

CURVES = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "squared_relu": lambda x: F.relu(x) ** 2,
    "star_relu": lambda x: 0.8944 * F.relu(x) ** 2 - 0.4472,
    "smelu": lambda x: torch.where(x >= 2, x, torch.where(x <= -2, 0, (x + 2) ** 2 / 8)),
}
GATES = {"glu": torch.sigmoid, "geglu": F.gelu, "swiglu": F.silu}


def activate(name, x):
    if name not in GATES:
        return CURVES[name](x)
    gate, up = x.chunk(2, dim=-1)
    return GATES[name](gate) * up


class Op(NamedTuple):
    ours: Callable
    reference: Callable
    shapes: Callable  # of the arguments, from the leading dimensions and three numbers of features

    def arguments(self, leading=(5,), features=(8, 16, 24), device="cpu", dtype=torch.float32):
        """Scaled so that a pre-activation reaches well into both tails."""
        shapes = self.shapes(tuple(leading), *features)
        tensors = [torch.randn(shape, device=device) for shape in shapes]
        for tensor in tensors[2 if self in GATED.values() else 1 :]:
            if tensor.dim() == 2:
                tensor *= 2 / max(tensor.shape[1], 1) ** 0.5
        return [tensor.to(dtype).requires_grad_() for tensor in tensors]


def _dense_shapes(leading, n_in, _, n_out):
    return [(*leading, n_in), (n_out, n_in), (n_out,)]


def activated(name):
    return Op(partial(linear, activation=name), lambda *args: activate(name, F.linear(*args)), _dense_shapes)


def two_layers(name):
    def shapes(leading, n_in, middle, n_out):
        wide = 2 * middle if name in GATES else middle
        return [(*leading, n_in), (wide, n_in), (wide,), (n_out, middle), (n_out,)]

    def reference(x, weight1, bias1, weight2, bias2):
        return F.linear(activate(name, F.linear(x, weight1, bias1)), weight2, bias2)

    return Op(partial(feed_forward, activation=name), reference, shapes)


def _gated(name):
    return Op(
        getattr(bert_engine, f"{name}_linear"),
        lambda x, y, weight, bias: F.linear(GATES[name](x) * y, weight, bias),
        lambda leading, *features: [(*leading, features[0]), *_dense_shapes(leading, *features)],
    )


GATED = {f"{name}_linear": _gated(name) for name in GATES}
# One of each kind of chain.
KINDS = {
    "dense": Op(bert_engine.fused_dense_function, F.linear, _dense_shapes),
    "linear_gelu": activated("gelu"),
    "dense_gelu_dense": two_layers("gelu_tanh")._replace(ours=bert_engine.fused_dense_gelu_dense_function),
    "glu_linear": GATED["glu_linear"],
}
EVERY_OP = {
    **KINDS,
    **GATED,
    "no_bias": Op(bert_engine.dense_no_bias_function, F.linear, lambda *sizes: _dense_shapes(*sizes)[:2]),
    **{f"linear_{name}": activated(name) for name in CURVES | GATES},
    **{f"two_layers_{name}": two_layers(name) for name in CURVES | GATES},
}


def results(function, arguments, d_output=None):
    """The output, and the gradient of each argument that needs one."""
    output = function(*arguments)
    if d_output is None:
        d_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    needing = [argument for argument in arguments if argument is not None and argument.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, needing, d_output.to(output))]


def assert_matches_reference(op, arguments, d_output=None, ours=None):
    in_fp64 = [None if a is None else a.detach().double().requires_grad_(a.requires_grad) for a in arguments]
    output, *gradients = zip(
        results(ours or op.ours, arguments, d_output),
        results(op.reference, arguments, d_output),
        results(op.reference, in_fp64, d_output),
        strict=True,
    )
    for result, of_torch, _ in [output, *gradients]:
        assert result.dtype == of_torch.dtype
    assert_as_accurate_as_torch(*output, name="the output")
    for index, gradient in enumerate(gradients):
        assert_as_accurate_as_torch(*gradient, GRADIENT_FACTOR, f"gradient {index}")


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
