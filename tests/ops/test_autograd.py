import itertools

import pytest
import torch

from bert_engine.ops.amp import ParameterBuffers, use_buffers
from tests.accuracy import GRADIENT_FACTOR, assert_as_accurate_as_torch
from tests.ops.reference import KINDS, assert_same, results

kinds = pytest.mark.parametrize("op", KINDS.values(), ids=KINDS)


def saved_by(function, arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function(*arguments)
    return saved


@kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_subset_of_the_gradients(op, dtype, backend):
    arguments = op.arguments(device=backend, dtype=dtype)
    output, *gradients = results(op.ours, arguments)
    for wanted in filter(any, itertools.product([False, True], repeat=len(arguments))):
        some = [argument.detach().requires_grad_(needs) for argument, needs in zip(arguments, wanted, strict=True)]
        assert_same(results(op.ours, some), [output, *itertools.compress(gradients, wanted)])


@pytest.mark.parametrize("frozen, products", [((), 4), ((0,), 3), ((1, 3), 2), ((0, 1, 2), 1), ((0, 1, 2, 3), 0)])
def test_a_gradient_that_nobody_needs_costs_no_gemm(frozen, products, monkeypatch):
    monkeypatch.setenv("BERT_ENGINE_CPU_GEMM", "torch")  # which the profiler sees
    op = KINDS["dense_gelu_dense"]
    arguments = [argument.requires_grad_(i not in frozen) for i, argument in enumerate(op.arguments())]
    loss = op.ours(*arguments).sum()
    with torch.autograd.profiler.profile() as profile:
        loss.backward()
    assert sum(event.name in ("aten::mm", "aten::addmm") for event in profile.function_events) == products


def test_glu_linear_keeps_x_y_and_the_weight_only(device):
    op = KINDS["glu_linear"]
    arguments = op.arguments(device=device)
    assert [t.data_ptr() for t in saved_by(op.ours, arguments)] == [t.data_ptr() for t in arguments[:3]]


def test_frozen_weights_keep_only_what_the_input_gradient_needs():
    op = KINDS["dense_gelu_dense"]
    x, *parameters = op.arguments()
    saved = saved_by(op.ours, [x, *(parameter.detach() for parameter in parameters)])
    assert [tuple(tensor.shape) for tensor in saved if tensor.shape[0] == len(x)] == [(5, 16)]


@kinds
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_kept_without_grad(op, mode, backend):
    arguments = op.arguments(device=backend, dtype=torch.bfloat16)
    with mode():
        assert not saved_by(op.ours, arguments)
        output = op.ours(*arguments)
    assert not output.requires_grad
    assert_same(output, op.ours(*arguments))


@kinds
def test_a_second_backward_gives_the_same_gradients(op, backend):
    arguments = op.arguments(device=backend, dtype=torch.bfloat16)
    output = op.ours(*arguments)
    d_output = torch.randn_like(output)
    assert_same(*(torch.autograd.grad(output, arguments, d_output, retain_graph=True) for _ in range(2)))


@kinds
def test_double_backward_is_refused(op):
    x, *others = op.arguments()
    output = op.ours(x, *(other.detach() for other in others))
    (d_x,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        d_x.sum().backward()


@kinds
def test_the_output_may_be_changed_in_place(op):
    arguments = op.arguments((2, 3))
    in_place = results(lambda *args: op.ours(*args).mul_(2), arguments)
    assert_same(in_place, results(lambda *args: 2 * op.ours(*args), arguments))


@kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("input_type", [torch.float32, torch.float16], ids=str)
def test_autocast_runs_in_its_own_type(op, dtype, input_type, device):
    x, *others = op.arguments((33,), device=device)
    arguments = [x.detach().to(input_type).requires_grad_(), *others]
    autocast = torch.autocast(device.type, dtype)
    ours, of_torch = results(autocast(op.ours), arguments), results(autocast(op.reference), arguments)
    exact = results(op.reference, [argument.detach().double().requires_grad_() for argument in arguments])
    assert [result.dtype for result in ours] == [dtype, *(argument.dtype for argument in arguments)]
    assert_same(ours[0], op.ours(*(argument.to(dtype) for argument in arguments)))
    for gradient, *references in zip(ours[1:], of_torch[1:], exact[1:], strict=True):
        assert_as_accurate_as_torch(gradient, *references, GRADIENT_FACTOR)


def test_autocast_leaves_fp64_alone():
    op = KINDS["dense"]
    with torch.autocast("cpu", torch.bfloat16):
        assert op.ours(*op.arguments(dtype=torch.float64)).dtype == torch.float64


@pytest.mark.parametrize("name", ["dense", "linear_gelu", "dense_gelu_dense"])
def test_buffers_supply_the_weights_and_take_their_gradients(name, device):
    op = KINDS[name]
    function = torch.autocast(device.type, torch.bfloat16)(op.ours)
    x, *parameters = op.arguments(device=device)
    others = op.arguments(device=device)[1:]
    d_output = torch.randn(5, 24, device=device).bfloat16()
    output, d_x, *gradients = results(function, [x, *others], d_output)

    # The odd offset is what a flat buffer of all the gradients gives.
    sums = [torch.ones(1 + p.numel(), device=device)[1:].view(p.shape) for p in parameters]
    copies = [other.detach().bfloat16() for other in others]
    with use_buffers(
        {id(p): ParameterBuffers(copy, into) for p, copy, into in zip(parameters, copies, sums, strict=True)}
    ):
        buffered_output = function(x, *parameters)
        buffered_output.backward(d_output)
    assert_same([buffered_output, x.grad], [output, d_x])
    torch.testing.assert_close(sums, [1 + gradient for gradient in gradients])
    assert all(parameter.grad is None for parameter in parameters)
