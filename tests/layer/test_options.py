"""The five flags and gradient_checkpointing: what they keep, and that they leave the results alone."""

import copy
import itertools

import pytest
import torch

from benchmarks.options import MEMORY_FLAGS, kept_bytes
from tests.layer.reference import (
    MODERN,
    assert_identical,
    assert_same_to_rounding,
    gradients_of,
    make_layer,
    offsets,
    random_input,
    results_of,
)

pytestmark = pytest.mark.usefixtures("repeatable")


def with_options(layer, *names):
    layer = copy.deepcopy(layer)
    layer.set_options(**dict.fromkeys(names, True))
    return layer


@pytest.mark.parametrize("fields", [{}, {"pre_layer_norm": True}, MODERN], ids=["post-LN", "pre-LN", "modern"])
def test_every_combination_gives_the_same_gradients_with_dropout(backend, dtype, fields):
    layer = make_layer(backend, dtype=dtype, dropout=0.1, **fields)
    x, names = (
        random_input(layer, 2, 21),
        ["gelu_checkpoint", "normalize_invertible", "test_gemm", "gradient_checkpointing"],
    )
    expected = results_of(layer, x)
    for flags in itertools.product([False, True], repeat=len(names)):
        layer.set_options(**dict(zip(names, flags, strict=True)))
        assert_same_to_rounding(results_of(layer, x), expected, layer.inter_w.dtype)


@pytest.mark.parametrize("layout", ["dense", "padded", "packed"])
@pytest.mark.parametrize("option", ["gradient_checkpointing", None])
def test_bit_for_bit_with_dropout(backend, dtype, layout, option):
    """Without an option, this is two runs from one seed."""
    layer = make_layer(backend, dtype=dtype, dropout=0.1)
    x, arguments = random_input(layer, 2, 300), {}
    if layout == "padded":
        arguments["attention_mask"] = torch.rand(2, 300, device=backend) > 0.3
    if layout == "packed":
        x, arguments = random_input(layer, 600), {"cu_seqlens": offsets([40, 530, 30], backend)}
    other = with_options(layer, *filter(None, [option]))
    assert_identical(results_of(other, x, **arguments), results_of(layer, x, **arguments))
    assert not torch.equal(results_of(layer, x, **arguments, seed=2)[0], results_of(layer, x, **arguments)[0])


def test_deepspeeds_two_flags_without_effect_have_none(device):
    layer = make_layer(device, dropout=0.1)
    x, other = random_input(layer, 2, 21), with_options(layer, "attn_dropout_checkpoint", "stochastic_mode")
    assert_identical(results_of(other, x), results_of(layer, x))


@pytest.mark.parametrize("pre_layer_norm", [False, True])
@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ((), 32, 34),
        (("gelu_checkpoint",), 24, 25),
        (("normalize_invertible",), 28, 29),
        (MEMORY_FLAGS, 20, 21),
        (("gradient_checkpointing",), 2, 2.1),
    ],
)
def test_bytes_kept_for_each_token_and_hidden_unit(backend, pre_layer_norm, options, least, most):
    layer = with_options(make_layer(backend, dtype="bf16", dropout=0.1, pre_layer_norm=pre_layer_norm), *options)
    x = random_input(layer, 1, 512)
    assert least <= kept_bytes(layer, x) / x.numel() <= most


def test_memory_does_not_grow_with_the_square_of_the_length(backend):
    layer = make_layer(backend, 64, 1, dtype="bf16", dropout=0.1)
    short, long = (kept_bytes(layer, random_input(layer, 2048 // length, length)) for length in (256, 2048))
    assert long <= 1.01 * short


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_but_the_output_is_kept_without_grad(device, mode):
    layer = make_layer(device, dropout=0.1)
    x = random_input(layer, 2, 64)
    with mode():
        assert kept_bytes(layer, x) == x.nbytes


@pytest.mark.parametrize("scale", [0.0, 1e-7])
@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_normalize_invertible_stays_finite_with_a_scale_of_zero(device, dtype, pre_layer_norm, scale):
    layer = make_layer(device, dtype=dtype, normalize_invertible=True, pre_layer_norm=pre_layer_norm)
    layer.attn_nw.detach()[::3] = layer.norm_w.detach()[1::3] = scale
    assert all(tensor.isfinite().all() for tensor in results_of(layer, random_input(layer, 2, 20)))


def test_normalize_invertible_notices_an_output_changed_in_place():
    layer = make_layer(normalize_invertible=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        layer(random_input(layer, 1, 4)).relu_().sum().backward()


def test_a_pending_backward_keeps_the_options_of_its_forward(device):
    layer = make_layer(device, dropout=0.1)
    x = random_input(layer, 2, 9)
    expected = results_of(layer, x)
    torch.manual_seed(1)
    output = layer(x)
    layer.set_options(gelu_checkpoint=True, normalize_invertible=True)
    assert_identical(gradients_of(output, layer, x), expected[1:])


def test_a_bad_option_is_refused():
    layer = make_layer()
    with pytest.raises(TypeError, match="unknown option heads"):
        layer.set_options(heads=True)
    with pytest.raises(ValueError, match="gradient_checkpointing must be True or False"):
        layer.set_options(gradient_checkpointing="no")
