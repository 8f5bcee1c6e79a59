import pytest
import torch
import torch.nn.functional as F

from bert_engine.ops.cross_entropy import linear_cross_entropy
from tests.accuracy import GRADIENT_FACTOR, assert_as_accurate_as_torch

HIDDEN = 16


def draw(device, rows, columns, classes):
    shapes = [(rows, HIDDEN), (columns, HIDDEN), (columns,)]
    operands = [(torch.randn(shape, device=device) / 2).bfloat16().float().requires_grad_() for shape in shapes]
    labels = torch.randint(classes, (rows,), device=device)
    labels[1::4] = -100
    return operands, labels


def reference(operands, labels, classes, dtype, scale):
    x, weight, bias = operands = [operand.detach().to(dtype).requires_grad_() for operand in operands]
    logits = F.linear(x, weight, bias)[:, :classes]
    loss = F.cross_entropy(logits if dtype == torch.float64 else logits.float(), labels)
    return loss, torch.autograd.grad(loss * scale, operands)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns", "classes"), [(1, 2, 2), (70, 64, 50), (37, 301, 301), (9, 8448, 8421)])
def test_loss_and_gradients_are_as_accurate_as_torch(device, dtype, rows, columns, classes):
    operands, labels = draw(device, rows, columns, classes)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        score = linear_cross_entropy(*operands, labels, classes)
    gradients = [gradient.to(dtype) for gradient in torch.autograd.grad(score.loss * 64, operands)]

    theirs, exact = (reference(operands, labels, classes, kind, 64) for kind in (dtype, torch.float64))
    assert_as_accurate_as_torch(score.loss, theirs[0], exact[0])
    for triple in zip(gradients, theirs[1], exact[1], strict=True):
        assert_as_accurate_as_torch(*triple, GRADIENT_FACTOR)
    assert score.labelled == (labels >= 0).sum()


def test_padding_takes_no_probability_and_no_gradient(device):
    (x, weight, bias), labels = draw(device, 20, 64, 50)
    plain = linear_cross_entropy(x, weight, bias, labels, 50)
    with torch.no_grad():
        bias[50:] = 1e4
    loud = linear_cross_entropy(x, weight, bias, labels, 50)
    loud.loss.backward()
    assert loud == plain
    assert not weight.grad[50:].any() and not bias.grad[50:].any()


def test_a_guess_is_correct_where_the_label_is_the_first_largest_logit(device):
    logits = torch.zeros(4, 4104, device=device)
    logits[0, 4000] = logits[1, 7] = logits[1, 3000] = logits[2, 7] = logits[2, 3000] = 1
    arguments = torch.eye(4, device=device), logits.T.contiguous(), torch.zeros(4104, device=device)
    for labels, correct in ([4000, 7, 7, 0], 4), ([3999, 3000, -100, 1], 0):
        assert linear_cross_entropy(*arguments, torch.tensor(labels, device=device), 4104).correct == correct


@pytest.mark.parametrize("rows", [0, 6])
def test_nothing_to_predict_gives_zeros_and_no_nan(device, rows):
    operands, labels = draw(device, rows, 64, 50)
    score = linear_cross_entropy(*operands, labels.fill_(-100), 50)
    assert score.loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(score.loss, operands))


def test_a_loss_scale_keeps_small_probabilities_from_vanishing_in_fp16(device):
    x, weight = torch.ones(8, 8, device=device), torch.zeros(64, 8, device=device, requires_grad=True)
    bias, labels = torch.zeros(64, device=device), torch.zeros(8, dtype=torch.long, device=device)
    bias[0] = 18  # The others then have a probability of 1.5e-8, which fp16 rounds to 0.
    with torch.autocast(device.type, torch.float16):
        (linear_cross_entropy(x, weight, bias, labels, 64).loss * 2**16).backward()
    torch.testing.assert_close(weight.grad[1:] / 2**16, bias.softmax(0)[1:, None].expand(-1, 8), rtol=2e-3, atol=0)


def test_logits_that_overflow_give_a_loss_that_is_not_finite(device):
    (x, weight, bias), labels = draw(device, 4, 64, 50)
    with torch.no_grad():
        bias[3] = 1e6
    with torch.autocast(device.type, torch.float16):
        assert not linear_cross_entropy(x, weight, bias, labels, 50).loss.isfinite()


def test_a_second_backward_is_refused(device):
    operands, labels = draw(device, 4, 8, 8)
    loss = linear_cross_entropy(*operands, labels, 8).loss
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_label_among_the_padding_is_an_error_or_on_a_gpu_nan(device):
    operands, labels = draw(device, 4, 64, 50)
    labels[0] = 50
    if device.type == "cuda":
        assert linear_cross_entropy(*operands, labels, 50).loss.isnan()
        return
    with pytest.raises(ValueError, match="labels must be below 50"):
        linear_cross_entropy(*operands, labels, 50)
