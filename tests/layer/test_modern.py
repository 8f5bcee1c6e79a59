"""Layers without biases, with RMSNorm, rotary positions or a window."""

import pytest
import torch

import bert_engine
from tests.layer.reference import (
    MODERN,
    assert_matches_reference,
    assert_same_to_rounding,
    make_layer,
    offsets,
    random_input,
    results_of,
)


@pytest.mark.parametrize(
    ("fields", "absent"),
    [
        ({"attention_bias": False}, ["attn_qkvb", "attn_ob"]),
        ({"mlp_bias": False}, ["inter_b", "output_b"]),
        ({"norm_bias": False}, ["attn_nb", "norm_b"]),
        ({"norm": "rms"}, ["attn_nb", "norm_b"]),
        ({"input_norm": False, "pre_layer_norm": True}, ["norm_w", "norm_b"]),
        ({"input_norm": False, "fp32_residual": True}, []),
    ],
)
def test_absent_parameters_are_none(backend, dtype, fields, absent):
    layer = make_layer(backend, dtype=dtype, **fields)
    assert [name for name in layer._handle.names if getattr(layer, name) is None] == absent
    assert len(layer.state_dict()) == 12 - len(absent)
    assert_matches_reference(layer, random_input(layer, 2, 21))


@pytest.mark.parametrize("input_norm", [False, True])
@pytest.mark.parametrize("hidden_size", [512, 768, 1024, 1088])
@pytest.mark.parametrize("biases", [False, True])
def test_each_width_of_the_norm_kernels(device, hidden_size, input_norm, biases):
    fields = {**MODERN, "input_norm": input_norm, "intermediate_size": 16, "norm_bias": biases, "mlp_bias": biases}
    layer = make_layer(
        device, hidden_size, hidden_size // 64, dtype="bf16", hidden_dropout_ratio=0.1 * biases, **fields
    )
    assert_matches_reference(layer, random_input(layer, *((1, 9) if device.type == "cpu" else (20, 250))))


@pytest.mark.parametrize(("hidden", "heads"), [(32, 4), (52, 2), (160, 2), (800, 1), (100, 5)])
def test_any_head_size(backend, hidden, heads):
    layer = make_layer(backend, hidden, heads, intermediate_size=75, dtype="bf16", norm="rms", **MODERN)
    assert_matches_reference(layer, random_input(layer, 2, 16))


def test_fp16_activations_near_300_do_not_overflow_rms_norm(backend):
    layer = make_layer(backend, dtype="fp16", norm="rms")
    layer.attn_ob.detach().copy_(300 * torch.randn(128).sign())
    assert_matches_reference(layer, random_input(layer, 2, 20))


def test_a_bias_may_be_taken_away_and_a_norm_may_not():
    layer = make_layer()
    layer.attn_ob = None
    assert_matches_reference(layer, random_input(layer, 2, 9))
    layer.attn_nw = None
    with pytest.raises(ValueError, match="attn_nw must be a tensor; got None"):
        layer(random_input(layer, 2, 9))


@pytest.mark.parametrize("window", [0, 1, 63, 64, 65, 1000])
@pytest.mark.parametrize("causal", [False, True])
def test_windows_start_anew_in_each_packed_sequence(backend, dtype, window, causal):
    layer = make_layer(backend, 64, 1, dtype=dtype, intermediate_size=16, **{**MODERN, "window": window})
    cu_seqlens = offsets([3, 0, 140, 66], backend)
    assert_matches_reference(layer, random_input(layer, 209), causal=causal, cu_seqlens=cu_seqlens)


def test_a_padded_query_whose_whole_window_is_masked_reaches_no_real_row(backend, dtype):
    layer = make_layer(backend, dtype=dtype, **MODERN)
    x, keep = random_input(layer, 1, 90), (torch.arange(90, device=backend) < 20)[None]
    assert all(tensor.isfinite().all() for tensor in results_of(layer, x, keep))
    padded = results_of(layer, x, run=lambda x: layer(x, keep)[:, :20])
    assert_same_to_rounding(padded, results_of(layer, x, run=lambda x: layer(x[:, :20])), layer.attn_ow.dtype)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_angles_are_fp32_at_position_8191(backend, dtype):
    layer = make_layer(backend, dtype=dtype, rotary_theta=160000)
    positions = torch.tensor([0, 1, 4095, 8189, 8190, 8191] * 5, device=backend)
    assert_matches_reference(layer, random_input(layer, 2, 30), positions=positions)


def test_positions_keep_the_distances_of_a_batch_with_holes_when_it_is_packed(backend, dtype):
    layer = make_layer(backend, dtype=dtype, rotary_theta=100)
    x, keep = random_input(layer, 2, 40), torch.rand(2, 40, device=backend) > 0.4

    def packed(x):
        rows, packing = bert_engine.pack(x, keep)
        return layer(rows, cu_seqlens=packing.cu_seqlens, positions=packing.positions % 40)

    padded = results_of(layer, x, run=lambda x: layer(x, keep)[keep])
    assert_same_to_rounding(results_of(layer, x, run=packed), padded, x.dtype)


def test_frequencies_take_the_place_of_theta(backend, dtype):
    layer = make_layer(backend, dtype=dtype, rotary_theta=10000)
    assert_matches_reference(layer, random_input(layer, 2, 30), frequencies=torch.rand(32, device=backend))


@pytest.mark.parametrize(
    ("theta", "arguments", "message"),
    [
        (None, {"positions": torch.arange(5)}, "no rotary_theta"),
        (100, {"positions": torch.arange(5.0)}, "must be integers; got torch.float32"),
        (100, {"positions": torch.zeros(5, 2, dtype=torch.long)}, r"input of \[2, 5, 16\]; got \[5, 2\]"),
        (100, {"positions": [0, 1]}, "must be a tensor or None; got list"),
        (100, {"frequencies": torch.ones(8)}, r"frequencies must be \[4\].*got \[8\]"),
        (100, {"frequencies": torch.ones(4, requires_grad=True)}, "no gradient"),
    ],
)
def test_a_bad_rotation_is_refused(theta, arguments, message):
    layer = make_layer(hidden_size=16, rotary_theta=theta)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(random_input(layer, 2, 5), **arguments)


@pytest.mark.parametrize("activation", ["gelu", "geglu"])
def test_dropout_where_modernbert_has_it(backend, dtype, activation):
    rates = {"attention_output_dropout": 0.3, "activation_dropout": 0.2}
    layer = make_layer(backend, dtype=dtype, rates=rates, **{**MODERN, "activation": activation})
    assert_matches_reference(layer, random_input(layer, 2, 21))
