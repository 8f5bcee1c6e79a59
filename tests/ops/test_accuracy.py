import pytest
import torch

import bert_engine
from bert_engine.native import extension
from bert_engine.ops.dense import feed_forward, linear
from tests.accuracy import GRADIENT_FACTOR, assert_as_accurate_as_torch
from tests.ops.reference import CURVES, EVERY_OP, GATES, KINDS, assert_matches_reference, results

TYPES = [torch.float32, torch.float16, torch.bfloat16]


def test_the_reference_and_the_enum_cover_the_table():
    names = extension().activation_names()
    assert {name for name in names if not extension().is_gated(name)} == set(CURVES) == set(bert_engine.Activation)
    assert {name for name in names if extension().is_gated(name)} == set(GATES)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", EVERY_OP)
def test_as_accurate_as_torch(name, dtype, backend):
    op = EVERY_OP[name]
    assert_matches_reference(op, op.arguments((3, 67), (72, 136, 40), backend, dtype))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    "rows, features", [(1, (33, 65, 47)), (37, (13, 531, 7)), (33, (20, 24, 16)), (33, (16, 24, 20))]
)
@pytest.mark.parametrize("name", KINDS)
def test_sizes_that_are_not_aligned(name, rows, features, dtype, device):
    op = KINDS[name]
    assert_matches_reference(op, op.arguments((rows,), features, device, dtype))


@pytest.mark.parametrize("name", EVERY_OP)
def test_fp64_is_computed_in_fp64(name, device):
    op = EVERY_OP[name]
    arguments = op.arguments((2, 3), (3, 5, 4), device, torch.float64)
    torch.testing.assert_close(results(op.ours, arguments), results(op.reference, arguments), rtol=1e-12, atol=1e-12)
    assert torch.autograd.gradcheck(op.ours, arguments, fast_mode=True)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("low, high", [(-200, 200), (-12, 12), (-4, 0), (-0.01, 0.01)])
def test_each_curve_alone(name, low, high, dtype, backend):
    """Identity weights leave no error of a GEMM for that of the curve to hide behind."""
    x = torch.linspace(low, high, 4096, device=backend).to(dtype).view(-1, 8).requires_grad_()
    identity, ones = torch.eye(8).to(x), torch.ones_like(x)
    of_torch = results(CURVES[name], [x], ones)
    exact = results(CURVES[name], [x.detach().double().requires_grad_()], ones)
    for function in (
        lambda x: linear(x, identity, None, name),
        lambda x: feed_forward(x, identity, None, identity, None, name),
    ):
        value, slope = results(function, [x], ones)
        assert_as_accurate_as_torch(value, of_torch[0], exact[0], name="the value")
        assert_as_accurate_as_torch(slope, of_torch[1], exact[1], GRADIENT_FACTOR, "the slope")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CURVES | GATES)
def test_a_nan_comes_through(name, dtype, backend):
    """A loss scale finds an overflow by its NaN."""
    x, weight, bias = KINDS["dense"].arguments(device=backend, dtype=dtype)
    with torch.no_grad():
        x[2, 0] = torch.nan
        output = linear(x, weight, bias, name)
    assert output[2].isnan().all() and output[[0, 1, 3, 4]].isfinite().all()


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (5, 1, 1, 1), (1, 1, 3, 4), (3, 4, 1, 5), (3, 4, 5, 1)], ids=str)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.float16, 1e-2)])
@pytest.mark.parametrize("name", KINDS)
def test_sizes_of_one(name, sizes, dtype, tolerance, device):
    """So few numbers say nothing of torch's usual error, so the tolerance is the type's."""
    op = KINDS[name]
    arguments = op.arguments(sizes[:1], sizes[1:], device, dtype)
    expected = results(op.reference, arguments)
    torch.testing.assert_close(results(op.ours, arguments), expected, rtol=tolerance, atol=tolerance)
