"""The norm and dropout on their own."""

import pytest
import torch
import torch.nn.functional as F

from bert_engine.ops.dropout import dropout
from bert_engine.ops.norm import layer_norm
from tests.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR, assert_as_accurate_as_torch

FP32, BF16 = torch.float32, torch.bfloat16


@pytest.mark.parametrize("columns", [7, 100, 512, 768, 1024, 1028, 9001])
@pytest.mark.parametrize(("given", "dtype"), [(FP32, FP32), (FP32, BF16), (BF16, BF16), (torch.float16, FP32)])
@pytest.mark.parametrize("kind", ["shift", "no shift", "rms"])
def test_the_norm_matches_float64(device, columns, given, dtype, kind):
    x = (3 * torch.randn(2, 9 if device.type == "cpu" else 2000, columns, device=device) + 1).to(given)
    inputs = [x, *(torch.rand(1 + (kind == "shift"), columns, device=device) + 0.5)]
    d_output = torch.randn_like(x, dtype=dtype)

    def results(run, tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        output = run(*tensors)
        return [output, *torch.autograd.grad(output, tensors, d_output.to(output.dtype))]

    def in_pytorch(x, scale, shift=None):
        x = x.to(scale.dtype)
        return (
            F.rms_norm(x, [columns], scale, 1e-5) if kind == "rms" else F.layer_norm(x, [columns], scale, shift, 1e-5)
        )

    ours = results(lambda x, w, b=None: layer_norm(x, w, b, 1e-5, rms=kind == "rms", dtype=dtype), inputs)
    theirs = results(lambda *tensors: in_pytorch(*tensors).to(dtype), inputs)
    exact = results(in_pytorch, [tensor.double() for tensor in inputs])
    assert [tensor.dtype for tensor in ours] == [tensor.dtype for tensor in theirs]
    for index, compared in enumerate(zip(ours[:2], theirs, exact, strict=False)):
        assert_as_accurate_as_torch(*compared, GRADIENT_FACTOR if index else OUTPUT_FACTOR)
    for gradient, expected in zip(ours[2:], exact[2:], strict=True):
        assert (gradient - expected).norm() <= 1e-6 * expected.norm()  # sums in fp32, whatever the type


def test_the_norm_refuses_double_backward():
    x = torch.randn(3, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer_norm(x, torch.rand(8), None, 1e-5).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.square().sum().backward()


def test_dropout_draws_its_mask_again_in_backward(device):
    x = torch.ones(64, 100, device=device, requires_grad=True)
    output = dropout(x, 0.25)
    assert (output == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], output)
