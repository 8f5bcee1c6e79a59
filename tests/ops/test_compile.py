import pytest
import torch

import bert_engine
from bert_engine.ops.chain_calls import KEEP_FASTEST, KEEP_NOTHING
from tests.ops.reference import KINDS, assert_same, results, two_layers

OPS = {**KINDS, "two_layers_swiglu": two_layers("swiglu")}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_compiled_equals_eager_at_any_length(op, device):
    function = compiled(lambda *arguments: op.ours(*arguments), dynamic=True)
    for rows in (5, 7):
        arguments = op.arguments((2, rows), device=device, dtype=torch.bfloat16)
        assert_same(results(function, arguments), results(op.ours, arguments))


@pytest.mark.parametrize("wanted", [(True, False, False, False, False), (False, False, False, True, True)])
def test_compiled_with_some_gradients_or_none(wanted):
    op = KINDS["dense_gelu_dense"]
    arguments = [argument.requires_grad_(needs) for argument, needs in zip(op.arguments(), wanted, strict=True)]
    function = compiled(op.ours)
    assert_same(results(function, arguments), results(op.ours, arguments))
    with torch.no_grad():
        assert_same(function(*arguments), op.ours(*arguments))


@pytest.mark.slow
def test_modules_under_inductor_and_autocast(device):
    model = torch.nn.Sequential(
        bert_engine.FusedDense(8, 16),
        bert_engine.FusedLinear(16, 8, activation="smelu"),
        bert_engine.FusedDenseGeluDense(8, 32, 8),
    ).to(device)
    x = torch.randn(3, 5, 8, device=device)
    autocast = torch.autocast(device.type, torch.bfloat16)
    eager, ours = (
        results(lambda *_, call=call: autocast(call)(x), list(model.parameters()))
        for call in (model, compiled(model, "inductor"))
    )
    # Compiled, a weight's gradient passes through bf16 on its way to fp32.
    assert_same([result.bfloat16() for result in ours], [result.bfloat16() for result in eager])


def test_the_apex_calls_compile(device):
    def both_ways(x, weight1, bias1, weight2, bias2):
        output1, output2, gelu_in = bert_engine.ops.linear_gelu_linear_forward(x, weight1, bias1, weight2, bias2)
        gradients = bert_engine.ops.linear_gelu_linear_backward(x, gelu_in, output1, weight1, weight2, output2)
        output = bert_engine.ops.linear_bias_forward(x, weight1, bias1)
        return *gradients, *bert_engine.ops.linear_bias_backward(x, weight1, output)

    arguments = KINDS["dense_gelu_dense"].arguments(device=device)
    assert_same(compiled(both_ways)(*arguments), both_ways(*arguments))


def test_opcheck(device):
    forward = torch.ops.bert_engine.chain_forward.default
    x, *parameters = KINDS["dense_gelu_dense"].arguments(device=device)
    torch.library.opcheck(forward, (x, None, *parameters, "gelu", KEEP_FASTEST))
    x, y, weight, bias = KINDS["glu_linear"].arguments(device=device)
    torch.library.opcheck(forward, (x, y, None, None, weight, bias, "glu", KEEP_NOTHING))
