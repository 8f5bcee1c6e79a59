"""The output and all gradients against float64, for each device, type and layout."""

import pytest
import torch

from bert_engine.native.target import architecture_of
from tests.layer.in_pytorch import ACTIVATIONS
from tests.layer.reference import assert_matches_reference, make_layer, offsets, random_input

DTYPES = ["fp32", "fp16", "bf16"]
LAYOUTS = ["dense", "causal", "padded", "packed", "packed causal", "bias"]


def batch_of(layer, layout):
    device = layer.attn_qkvw.device
    arguments = {"causal": "causal" in layout}
    if "packed" in layout:
        lengths = [37, 0, 150, 1, 64]
        return random_input(layer, sum(lengths)), {**arguments, "cu_seqlens": offsets(lengths, device)}
    x = random_input(layer, 3, 70)
    if layout == "padded":
        arguments["attention_mask"] = (torch.arange(70) < torch.tensor([[70], [9], [33]])).long().to(device)
    if layout == "bias":
        arguments["attention_mask"] = torch.randn(1, layer.config.heads, 70, 70).to(x).requires_grad_()
    return x, arguments


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pre_layer_norm", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_matches_float64(backend, dtype, layout, pre_layer_norm, dropout):
    layer = make_layer(backend, dtype=dtype, dropout=dropout, pre_layer_norm=pre_layer_norm)
    x, arguments = batch_of(layer, layout)
    if "library" in layer.explain(x, **arguments).split("attention: ")[1].split(",")[0]:  # it hides its mask
        layer = make_layer(backend, dtype=dtype, dropout=dropout, pre_layer_norm=pre_layer_norm, attn_dropout_ratio=0)
    assert_matches_reference(layer, x, **arguments)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_general_attention_matches_float64_with_dropout(device, dtype, layout):
    layer = make_layer(device, hidden_size=134, heads=2, dtype=dtype, dropout=0.2)
    x, arguments = batch_of(layer, layout)
    assert "attention: general" in layer.explain(x, **arguments)
    assert_matches_reference(layer, x, **arguments)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(backend, activation):
    layer = make_layer(backend, activation=activation, dtype="fp32" if backend.type == "cpu" else "bf16")
    assert_matches_reference(layer, random_input(layer, 2, 40))


@pytest.mark.parametrize("hidden_size", [768, 1024, 1032, 2050])
@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_wide_rows_with_dropout(device, hidden_size, pre_layer_norm):
    fields = {"intermediate_size": 16, "hidden_dropout_ratio": 0.1, "pre_layer_norm": pre_layer_norm}
    layer = make_layer(device, hidden_size, **fields, dtype="fp32" if device.type == "cpu" else "bf16")
    assert_matches_reference(layer, random_input(layer, 1, 19))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [("fp16", "dense"), ("fp16", "packed"), ("fp16", "padded"), ("fp32", "dense"), ("fp32", "bias")],
)
def test_library_dropout_gradient_matches_finite_differences(dtype, layout):
    layer = make_layer("cuda", 136, heads=1, dtype=dtype, attn_dropout_ratio=0.5)  # too wide a head for our kernels
    x, arguments = batch_of(layer, layout)
    if layout == "packed" and architecture_of(x.device) < 80:
        pytest.skip("FlashAttention-2 needs sm_80")
    assert "attention: library" in layer.explain(x, **arguments)
    d_output = torch.randn_like(x)

    def loss(qkv_weight):
        torch.manual_seed(1)
        output = torch.func.functional_call(layer, {"attn_qkvw": qkv_weight}, (x,), arguments)
        return (output.double() * d_output).sum()

    weight = layer.attn_qkvw
    (gradient,) = torch.autograd.grad(loss(weight), weight)
    # Along the gradient itself: one taken under another mask has as large a norm, but a far smaller slope.
    step = 0.01 * weight.std() / gradient.std() * gradient
    ahead, behind = (weight + step).detach(), (weight - step).detach()
    predicted = (gradient.double() * (ahead.double() - behind.double())).sum()
    assert (loss(ahead) - loss(behind)).item() == pytest.approx(predicted.item(), rel=0.02)
