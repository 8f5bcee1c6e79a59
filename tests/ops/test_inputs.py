"""Odd inputs work, and wrong ones get an error that says what was needed and what came."""

import pytest
import torch

import bert_engine
from bert_engine.ops.dense import linear
from tests.ops.reference import KINDS, assert_matches_reference, assert_same, results

kinds = pytest.mark.parametrize("op", KINDS.values(), ids=KINDS)
types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@kinds
@types
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3), (0,), (2, 0, 3)], ids=str)
def test_any_leading_dimensions(op, leading, dtype, device):
    assert_matches_reference(op, op.arguments(leading, device=device, dtype=dtype))


@kinds
@types
@pytest.mark.parametrize("features", [(0, 8, 8), (8, 0, 8), (8, 8, 0)], ids=str)
def test_no_features(op, features, dtype, device):
    assert_matches_reference(op, op.arguments((3,), features, device, dtype))


@kinds
def test_a_bias_may_be_none(op, device):
    arguments = op.arguments(device=device, dtype=torch.bfloat16)
    assert_matches_reference(op, [None if argument.dim() == 1 else argument for argument in arguments])


def _transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def _sliced(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def _padded(tensor):
    return torch.cat([tensor, tensor[..., :3]], dim=-1)[..., :-3]


def _misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@kinds
@types
@pytest.mark.parametrize("layout", [_transposed, _sliced, _padded, _misaligned])
def test_strides_change_nothing(op, layout, dtype, device):
    arguments = op.arguments((3, 5), device=device, dtype=dtype)
    d_output = torch.randn_like(op.reference(*arguments))
    strided = [layout(argument.detach()).requires_grad_() for argument in arguments]
    assert_same(results(op.ours, strided, layout(d_output)), results(op.ours, arguments, d_output))


@kinds
def test_expanded_input_and_gradient(op, device):
    x, *others = op.arguments(device=device)
    d_output = torch.ones((), device=device).expand(5, 24)
    assert_matches_reference(op, [x.detach()[:1].expand(5, -1).requires_grad_(), *others], d_output)


@types
def test_the_halves_of_one_tensor_as_x_and_y(dtype, device):
    op = KINDS["glu_linear"]
    x, y, weight, bias = op.arguments((2, 5), device=device, dtype=dtype)
    halves = op._replace(
        ours=lambda both, *rest: op.ours(*both.chunk(2, -1), *rest),
        reference=lambda both, *rest: op.reference(*both.chunk(2, -1), *rest),
    )
    assert_matches_reference(halves, [torch.cat([x, y], -1).detach().requires_grad_(), weight, bias])


X, W, B = torch.ones(2, 8), torch.ones(5, 8), torch.ones(5)
dense, two_layers = bert_engine.fused_dense_function, bert_engine.fused_dense_gelu_dense_function
WRONG_CALLS = [
    (dense, (X[:, :7], W, B), ValueError, r"input must be \[\.\.\., 8\].*got \[2, 7\]"),
    (dense, (X[0, 0], W, B), ValueError, r"input must be \[\.\.\., features\]"),
    (dense, (X, W[0], B), ValueError, r"weight must be \[out_features, in_features\]; got \[8\]"),
    (dense, (X, W, B[:4]), ValueError, r"bias must be .*\[5\]; got \[4\]"),
    (dense, (X, W.half(), B), TypeError, "weight must have the type of input, torch.float32; got torch.float16"),
    (dense, (X, W, B.double()), TypeError, "bias must have the type of input, torch.float32; got torch.float64"),
    (dense, (X.long(), W.long(), None), TypeError, "input must be float64, .*; got torch.int64"),
    (dense, (X, W.to("meta"), B), ValueError, "weight must be on the device of input, cpu; got meta"),
    (dense, (X.to_sparse(), W, B), TypeError, "input must be a plain dense tensor"),
    (dense, (X, None, B), TypeError, "weight must be a tensor; got NoneType"),
    (dense, (X, W, 1.0), TypeError, "bias must be a tensor or None; got float"),
    (linear, (X, W, B, "gleu"), ValueError, "one of gelu, .*swiglu; got 'gleu'"),
    (linear, (X, W, B, "glu"), ValueError, "even out_features; got 5"),
    (two_layers, (X, W, B, W, B), ValueError, r"weight2 must be \[out_features, 5\].*got \[5, 8\]"),
    (two_layers, (X, W, B, None, None), TypeError, "weight2 must be a tensor"),
    (bert_engine.glu_linear, (X, X[:1], W, B), ValueError, r"y must be .*\[2, 8\].*got \[1, 8\]"),
    (bert_engine.ops.linear_bias_backward, (X, W, X), ValueError, r"d_output must be .*\[2, 5\].*got \[2, 8\]"),
    (
        bert_engine.ops.linear_gelu_linear_backward,
        (X, X, X[:, :5], W, W.T, X),
        ValueError,
        r"gelu_in must be .*\[2, 5\]",
    ),
]


@pytest.mark.parametrize("function, arguments, error, message", WRONG_CALLS, ids=[call[3] for call in WRONG_CALLS])
def test_wrong_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
