"""The layer as a module: its parameters, its copies, and its place in the registry."""

import copy
import gc
import io
import pickle

import pytest
import torch

import bert_engine
from bert_engine.native import extension
from tests.layer.reference import (
    assert_identical,
    assert_matches_reference,
    assert_same_to_rounding,
    make_layer,
    random_input,
    results_of,
)


def test_parameters_have_deepspeeds_names_and_berts_initial_values():
    layer = bert_engine.create_layer(
        {"hidden_size": 64, "heads": 2, "intermediate_size": 96, "initializer_range": 0.05}
    )
    assert {name: list(tensor.shape) for name, tensor in layer.state_dict().items()} == {
        "attn_qkvw": [192, 64], "attn_qkvb": [192], "attn_ow": [64, 64], "attn_ob": [64],
        "attn_nw": [64], "attn_nb": [64], "inter_w": [96, 64], "inter_b": [96],
        "output_w": [64, 96], "output_b": [64], "norm_w": [64], "norm_b": [64],
    }  # fmt: skip
    for name, parameter in layer.named_parameters():
        if parameter.dim() == 2:
            assert parameter.std().item() == pytest.approx(0.05, rel=0.05)
        else:
            assert (parameter == name.endswith("w")).all()


def test_a_thousand_layers_leave_nothing_behind(device):
    def allocated():
        return torch.cuda.memory_allocated() if device.type == "cuda" else 0

    def use_one():
        layer = bert_engine.TransformerLayer(config).to(device)
        assert layer.layer_id in bert_engine.live_layers()
        layer(x).sum().backward()

    config, x = bert_engine.TransformerConfig(hidden_size=8, heads=1), torch.randn(1, 2, 8, device=device)
    use_one()
    gc.collect()
    before = bert_engine.live_layers(), allocated()
    for _ in range(1000):
        use_one()
    assert (bert_engine.live_layers(), allocated()) == before


def test_a_layer_lives_until_its_last_backward():
    layer = make_layer()
    layer_id, output = layer.layer_id, layer(random_input(layer, 1, 2))
    del layer
    assert layer_id in bert_engine.live_layers()
    del output
    assert layer_id not in bert_engine.live_layers()
    with pytest.raises(ValueError, match=f"no layer has the id {layer_id}"):
        extension().destroy_layer(layer_id)


def through_torch_save(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_shares_nothing(device, repeatable, duplicate):
    layer = make_layer(device, dropout=0.1, pre_layer_norm=True)
    layer.set_options(gradient_checkpointing=True)
    x, twin = random_input(layer, 2, 9), duplicate(layer)
    expected = [tensor.detach() for tensor in results_of(layer, x)]
    assert twin.layer_id != layer.layer_id
    assert twin._handle.gradient_checkpointing
    layer.attn_ow.detach().zero_()
    del layer
    assert_identical(results_of(twin, x), expected)


def test_a_shallow_copy_has_a_layer_of_its_own():
    layer = make_layer()
    assert copy.copy(layer).layer_id != layer.layer_id


def test_to_changes_device_and_type(device):
    layer = make_layer(hidden_dropout_ratio=0.1)
    for place in [("cpu", torch.float32), (device, torch.bfloat16), (device, torch.float32), ("cpu", torch.float16)]:
        assert_matches_reference(layer.to(*place), random_input(layer, 2, 21))


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_torchs_default_type_changes_nothing(device, default):
    layer = make_layer(device, dropout=0.1)
    x, keep = random_input(layer, 2, 21), torch.rand(2, 21, device=device) > 0.3
    expected = results_of(layer, x, keep)
    torch.set_default_dtype(default)
    try:
        assert_same_to_rounding(results_of(layer, x, keep), expected, x.dtype)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("assign", [False, True])
def test_built_on_the_meta_device(device, assign):
    source = make_layer(device)
    with torch.device("meta"):
        layer = bert_engine.create_layer(source.config)
    assert all(parameter.is_meta for parameter in layer.parameters())
    if not assign:
        layer.to_empty(device=device).reset_parameters()
        assert (layer.norm_w == 1).all()
    layer.load_state_dict(source.state_dict(), assign=assign)
    x = random_input(source, 2, 9)
    assert torch.equal(layer(x), source(x))


def test_a_parametrized_weight_is_read_at_each_call():
    layer = make_layer()
    x = random_input(layer, 1, 5)
    expected = layer(x)
    torch.nn.utils.parametrizations.weight_norm(layer, "inter_w")
    torch.testing.assert_close(layer(x), expected)
    layer(x).square().sum().backward()
    assert layer.parametrizations.inter_w.original0.grad.any()


def test_explain_names_the_path_and_the_reason(device):
    layer = make_layer(device, 52, 2)
    text = layer.explain(random_input(layer, 1, 5))
    assert "torch.float32" in text
    assert "attention: general" in text
    assert ("CPU" if device.type == "cpu" else "head size") in text
    with torch.autocast(device.type, torch.bfloat16):
        assert "torch.bfloat16" in layer.explain(random_input(layer, 1, 5))
