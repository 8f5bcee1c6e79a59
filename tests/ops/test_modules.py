"""The interfaces of Apex and xFormers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bert_engine
from tests.ops.reference import CURVES, KINDS, assert_same, results


def seeded(make):
    torch.manual_seed(3)
    return make()


def assert_twins(make_ours, make_torch):
    """The same initial parameters from the same seed, and in eval mode the same output and gradients."""
    ours, theirs = seeded(make_ours).eval(), seeded(make_torch)
    assert_same(list(ours.parameters()), list(theirs.parameters()))
    x = torch.randn(2, 3, 8)
    torch.testing.assert_close(*(results(lambda *_, m=m: m(x), list(m.parameters())) for m in (ours, theirs)))


@pytest.mark.parametrize("bias", [True, False])
def test_fused_dense(bias):
    assert_twins(lambda: bert_engine.FusedDense(8, 5, bias), lambda: nn.Linear(8, 5, bias))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("options", [{}, {"approximate": "none"}])
def test_fused_dense_gelu_dense(bias, options):
    gelu = nn.GELU(options.get("approximate", "tanh"))
    assert_twins(
        lambda: bert_engine.FusedDenseGeluDense(8, 12, 5, bias, **options),
        lambda: nn.Sequential(nn.Linear(8, 12, bias), gelu, nn.Linear(12, 5, bias)),
    )


def test_fused_linear_has_no_bias_or_activation_by_default():
    assert_twins(lambda: bert_engine.FusedLinear(8, 5), lambda: nn.Linear(8, 5, bias=False))


@pytest.mark.parametrize("member", bert_engine.Activation)
def test_fused_linear_takes_a_member_or_its_string(member):
    x = torch.randn(4, 8)
    for activation in (member, member.value):
        module = bert_engine.FusedLinear(8, 5, True, activation)
        torch.testing.assert_close(module(x), CURVES[member.value](F.linear(x, module.weight, module.bias)))


def test_parameter_names():
    assert list(bert_engine.FusedDense(2, 3).state_dict()) == ["weight", "bias"]
    assert list(bert_engine.FusedLinear(2, 3, bias=True).state_dict()) == ["weight", "bias"]
    assert list(bert_engine.FusedDenseGeluDense(2, 3, 4).state_dict()) == ["weight1", "bias1", "weight2", "bias2"]


def test_copies_and_pickles_work():
    module, x = bert_engine.FusedLinear(8, 5, True, bert_engine.Activation.StarReLU), torch.randn(4, 8)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same(twin(x), module(x))


@pytest.mark.parametrize(
    "make, error, message",
    [
        (lambda: bert_engine.FusedLinear(2, 3, activation="gleu"), ValueError, "one of gelu, .*smelu; got 'gleu'"),
        (lambda: bert_engine.FusedLinear(2, 4, activation="glu"), ValueError, "got 'glu'"),
        (lambda: bert_engine.FusedLinear(2, 3, activaton="gelu"), TypeError, "activaton"),
        (
            lambda: bert_engine.FusedDenseGeluDense(2, 3, 4, approximate="erf"),
            ValueError,
            "'tanh' or 'none'; got 'erf'",
        ),
        (lambda: bert_engine.FusedDense(-2, 3), ValueError, "0 or more; got -2"),
    ],
)
def test_wrong_options(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_linear_bias_calls(device):
    op = KINDS["dense"]
    x, weight, bias = arguments = op.arguments((2, 5), device=device)
    output = bert_engine.ops.linear_bias_forward(x, weight, bias)
    gradients = bert_engine.ops.linear_bias_backward(x, weight, output)
    torch.testing.assert_close([output, *gradients], results(op.reference, arguments, output), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-12), (torch.float16, 2e-2)])
def test_linear_gelu_linear_calls(dtype, tolerance, backend):
    op = KINDS["dense_gelu_dense"]
    x, weight1, bias1, weight2, _ = arguments = op.arguments((2, 5), device=backend, dtype=dtype)
    output1, output2, gelu_in = bert_engine.ops.linear_gelu_linear_forward(*arguments)
    d_output = torch.randn_like(output2)
    gradients = bert_engine.ops.linear_gelu_linear_backward(x, gelu_in, output1, weight1, weight2, d_output)
    before = F.linear(x, weight1, bias1)
    expected = [before, F.gelu(before, approximate="tanh"), *results(op.reference, arguments, d_output)]
    torch.testing.assert_close([gelu_in, output1, output2, *gradients], expected, rtol=tolerance, atol=tolerance)
