"""Fewer heads of K and V than of Q, a head size of their own, and a norm on each head of Q and K."""

import pytest
import torch

import bert_engine
from bert_engine.layer.functional import run_layer
from bert_engine.layer.parameters import parameter_layout
from bert_engine.support.errors import UserError
from tests.layer.reference import (
    assert_identical,
    assert_matches_reference,
    assert_same_to_rounding,
    make_layer,
    offsets,
    random_adapter,
    random_input,
    results_of,
)

QWEN = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "heads": 4,
    "kv_heads": 2,
    "head_size": 64,
    "qk_norm": True,
    "pre_layer_norm": True,
    "norm": "rms",
    "activation": "swiglu",
    "attention_bias": False,
    "mlp_bias": False,
    "rotary_theta": 1e6,
    "fp32_residual": True,
    "layer_norm_eps": 1e-6,
}


@pytest.mark.parametrize(
    "own",
    [
        {"kv_heads": 2},
        {"kv_heads": 1, "rotary_theta": 100, "window": 9},
        {"head_size": 40, "heads": 5},
        {"qk_norm": True},
        {"qk_norm": True, "kv_heads": 1, "head_size": 26, "rotary_theta": 100},
        {"qk_norm": True, "kv_heads": 1, "head_size": 272, "heads": 2},
    ],
    ids=str,
)
def test_each_option_on_a_layer_with_biases(backend, dtype, own):
    layer = make_layer(backend, **{"hidden_size": 64, "heads": 4, "layer_norm_eps": 1e-6, **own}, dtype=dtype)
    assert_matches_reference(layer, random_input(layer, 2, 70))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_size", [64, 128])
def test_all_together_on_a_packed_batch(backend, dtype, head_size, causal):
    layer, lengths = make_layer(backend, **QWEN | {"head_size": head_size}, dtype=dtype), [1, 0, 300, 65, 21]
    x = random_input(layer, sum(lengths))
    assert_matches_reference(layer, x, causal=causal, cu_seqlens=offsets(lengths, backend))


@pytest.mark.parametrize(
    "own",
    [
        {"kv_heads": 1, "window": 70, "attention_bias": True},
        {"kv_heads": 4},
        {"qk_norm": False},
        {"head_size": 72, "rotary_theta": None},
        {"head_size": 96},
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, True])
def test_wide_heads_packed_and_padded(device, dtype, own, causal):
    layer, lengths = make_layer(device, **QWEN | {"head_size": 128} | own, dtype=dtype), [130, 0, 64, 255, 1]
    assert_matches_reference(
        layer, random_input(layer, sum(lengths)), causal=causal, cu_seqlens=offsets(lengths, device)
    )
    keep = torch.arange(150, device=device) >= torch.tensor([[0], [66], [9]], device=device)
    assert_matches_reference(layer, random_input(layer, 3, 150), keep, causal=causal)


def test_left_padding_and_dropout(backend, dtype):
    layer = make_layer(backend, **QWEN, dtype=dtype, dropout=0.1)
    keep = torch.arange(70, device=backend) >= torch.tensor([[0], [66], [9]], device=backend)
    assert_matches_reference(layer, random_input(layer, 3, 70), keep, causal=True)


@pytest.mark.parametrize("targets", [["query", "value", "attention_output"], ["key"], ["qkv"]], ids=str)
def test_adapters_come_before_the_norm(device, dtype, targets):
    layer = make_layer(device, **QWEN, dtype=dtype)
    adapters = [random_adapter(layer, target) for target in targets]
    assert_matches_reference(layer, random_input(layer, 2, 33), causal=True, adapters=adapters)


def test_a_scale_of_zero_and_a_frozen_rest_still_give_the_scales_their_gradient(device):
    layer = make_layer(device, **QWEN).requires_grad_(False)
    layer.qk_nw[::3] = 0
    layer.qk_nw.requires_grad_()
    assert_matches_reference(layer, random_input(layer, 2, 21).detach())


@pytest.mark.parametrize("flag", ["gelu_checkpoint", "gradient_checkpointing"])
def test_recomputing_repeats_bit_for_bit(device, flag):
    layer = make_layer(device, **QWEN, dtype="bf16", dropout=0.1)
    x = random_input(layer, 2, 70)
    expected = results_of(layer, x, causal=True)
    layer.set_options(**{flag: True})
    assert_identical(results_of(layer, x, causal=True), expected)


@pytest.mark.gpu
def test_wide_heads_repeat_bit_for_bit_over_many_blocks():
    layer, lengths = make_layer("cuda", **QWEN | {"head_size": 128}, dtype="bf16"), [700, 90, 513, 64, 300] * 8
    x, call = random_input(layer, sum(lengths)), {"causal": True, "cu_seqlens": offsets(lengths, "cuda")}
    assert_matches_reference(layer, x, **call)
    assert_identical(results_of(layer, x, **call), results_of(layer, x, **call))


def test_without_a_gradient_the_output_is_the_same(device):
    layer = make_layer(device, **QWEN, dtype="bf16")
    x = random_input(layer, 2, 70)
    with torch.no_grad():
        output = layer(x, causal=True)
    assert_identical([output], [layer(x, causal=True)])


@pytest.mark.filterwarnings("ignore:on the CPU, fp8")
@pytest.mark.parametrize("head_size", [64, 128])
def test_fp8_stays_near_half_precision(device, small_fp8, head_size):
    layer = make_layer(device, **QWEN | {"head_size": head_size}, dtype="bf16")
    x = random_input(layer, 2, 150)
    expected = results_of(layer, x, causal=True)
    layer.set_options(fp8=True)
    assert "FP8 products" in layer.explain(x)
    for ours, wanted in zip(results_of(layer, x, causal=True), expected, strict=True):
        assert 0 < (ours.float() - wanted.float()).norm() < 0.2 * wanted.float().norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_unequal_parts_give_the_results_of_whole_parameters(device, compiled):
    layer = make_layer(device, **QWEN | {"attention_bias": True})
    x = random_input(layer, 2, 9)
    rows = zip(parameter_layout(layer.config), layer._weights(), strict=True)
    weights = [None if p is None else p.split(row.blocks) for row, p in rows]

    def run(x):
        return run_layer(layer._handle, weights, x, training=True)

    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    assert_same_to_rounding(results_of(layer, x, run=run), results_of(layer, x), x.dtype)


def test_an_empty_batch_gives_gradients_of_zero(device):
    layer = make_layer(device, **QWEN)
    assert not any(result.any() for result in results_of(layer, random_input(layer, 0, 5)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_heads": 3}, "kv_heads must be a divisor of heads = 4; got 3"),
        ({"head_size": 7, "rotary_theta": 10}, "odd head size 7"),
        ({"head_size": 2048, "qk_norm": True}, "qk_norm must be False for a head size above 1024"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        bert_engine.create_layer({"hidden_size": 64, "heads": 4, **fields})
