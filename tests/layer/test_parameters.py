"""The table of parameters, and the forms in which a call may bring them."""

from pathlib import Path

import pytest
import torch

import bert_engine
from bert_engine.layer.functional import run_layer
from bert_engine.layer.parameters import parameter_layout
from bert_engine.migrations import load_pickle
from bert_engine.ops.amp import ParameterBuffers, use_buffers
from tests.layer.reference import assert_same_to_rounding, make_layer, random_input, results_of


def in_parts(layer):
    """Copies of its parameters, with Q, K, V and the halves of a gated matrix apart."""
    rows = zip(parameter_layout(layer.config), layer.parameters(), strict=True)
    return [tuple(part.detach().clone().requires_grad_() for part in p.split(row.blocks)) for row, p in rows]


def test_the_table_describes_the_modules_parameters():
    layer = make_layer(activation="swiglu")
    table = parameter_layout(layer.config)
    assert [(row.name, row.shape) for row in table] == [(n, list(p.shape)) for n, p in layer.named_parameters()]
    assert [row.name for row in table if row.role == "weight"] == ["attn_qkvw", "attn_ow", "inter_w", "output_w"]


@pytest.mark.parametrize("way", ["eager", "buffers", "compiled"])
def test_parts_give_the_results_of_whole_parameters(device, way):
    layer = make_layer(device, activation="swiglu")
    x, weights = random_input(layer, 2, 9), in_parts(layer)
    expected = results_of(layer, x)
    buffers = {id(part): torch.zeros_like(part) for parts in weights for part in parts}

    def run(x):
        return run_layer(layer._handle, weights, x, training=True)

    with use_buffers({key: ParameterBuffers(None, buffer) for key, buffer in buffers.items() if way == "buffers"}):
        output = (torch.compile(run, fullgraph=True, backend="aot_eager") if way == "compiled" else run)(x)
        output.backward(torch.arange(output.numel(), device=device).float().sin().view(output.shape))
    gradients = [torch.cat([buffers[id(p)] if way == "buffers" else p.grad for p in parts]) for parts in weights]
    assert_same_to_rounding([output, x.grad, *gradients], expected, x.dtype)


def test_tied_parts_add_into_one_lent_buffer(device):
    layer = make_layer(device)
    x, weights = random_input(layer, 2, 9), in_parts(layer)
    query, _, value = weights[0]
    weights[0], buffer = (query, query, value), torch.zeros_like(query)
    run_layer(layer._handle, weights, x, training=True).square().sum().backward()
    with use_buffers({id(query): ParameterBuffers(None, buffer)}):
        run_layer(layer._handle, weights, x, training=True).square().sum().backward()
    assert_same_to_rounding([buffer], [query.grad], x.dtype)


def test_layers_that_release_1_pickled_give_its_output_with_its_dropout():
    stored = load_pickle(Path(__file__).parents[1] / "stored/release-1/layers.pt")
    torch.manual_seed(1)
    output = stored["stack"](stored["x"])
    torch.testing.assert_close(output, stored["output"])
    output.square().sum().backward()
    assert all(parameter.grad is not None for parameter in stored["stack"].parameters())
    fields = {"intermediate_size": 8, "activation": "geglu", "pre_layer_norm": True, "gelu_checkpoint": True}
    assert stored["stack"][0].config == bert_engine.TransformerConfig(hidden_size=8, heads=2, **fields)
