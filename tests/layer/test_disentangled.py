"""Attention with relative positions, as in DeBERTa."""

import pytest
import torch

import bert_engine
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


def layer_and_table(device, buckets=16, farthest=40, **fields):
    layer = make_layer(
        device, intermediate_size=64, position_buckets=buckets, max_relative_positions=farthest, **fields
    )
    table = torch.randn(2 * (buckets or farthest), layer.config.hidden_size)
    return layer, table.to(layer.attn_qkvw).requires_grad_()


def results_with_table(layer, table, x, **arguments):
    torch.manual_seed(1)
    output = layer(x, relative_embeddings=table, **arguments)
    return [output, *torch.autograd.grad(output, [x, table, *layer.parameters()], x.detach().flip(-1))]


@pytest.mark.parametrize(
    ("buckets", "farthest", "length"),
    [(16, 40, 2), (16, 40, 270), (256, 512, 197), (None, 70, 200), (7, 300, 64), (2, 3, 21)],
)
def test_buckets_of_any_number_and_reach(backend, dtype, buckets, farthest, length):
    layer, table = layer_and_table(backend, buckets, farthest, dtype=dtype)
    assert_matches_reference(layer, random_input(layer, 2, length), relative_embeddings=table)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_a_packed_batch_with_dropout(backend, dtype):
    layer, table = layer_and_table(backend, 32, 100, dtype=dtype, dropout=0.1)
    lengths = [3, 0, 260, 64, 65, 1, 17, 128, 9, 30]
    x = random_input(layer, sum(lengths))
    assert_matches_reference(layer, x, cu_seqlens=offsets(lengths, backend), relative_embeddings=table)


@pytest.mark.parametrize("head_size", [8, 26, 40, 80])
def test_other_head_sizes(backend, head_size):
    layer, table = layer_and_table(backend, dtype="bf16", hidden_size=48, head_size=head_size)
    assert_matches_reference(layer, random_input(layer, 2, 70), relative_embeddings=table)


@pytest.mark.gpu
def test_more_tiles_than_blocks():
    layer, table = layer_and_table("cuda", 256, 512, dtype="bf16", hidden_size=64, heads=40, head_size=16, dropout=0.1)
    assert_matches_reference(layer, random_input(layer, 2, 700), relative_embeddings=table)


def test_padding_on_either_side_with_holes_and_a_row_of_nothing_else(backend, dtype):
    layer, table = layer_and_table(backend, dtype=dtype, dropout=0.1)
    keep = torch.ones(4, 140, dtype=torch.bool, device=backend)
    keep[0, :70] = keep[1, 100:] = keep[2, 30:40] = keep[3] = False
    assert_matches_reference(layer, random_input(layer, 4, 140), keep, relative_embeddings=table)


@pytest.mark.parametrize(("window", "causal"), [(None, True), (20, False)])
def test_a_band(device, window, causal):
    layer, table = layer_and_table(device, window=window)
    assert_matches_reference(layer, random_input(layer, 2, 150), causal=causal, relative_embeddings=table)


def test_adapters_project_the_table_too(device, dtype):
    layer, table = layer_and_table(device, dtype=dtype)
    adapters = [random_adapter(layer, target) for target in ("query", "key", "value", "qkv")]
    assert_matches_reference(layer, random_input(layer, 2, 33), adapters=adapters, relative_embeddings=table)


def test_a_frozen_table_and_layer(backend):
    layer, table = layer_and_table(backend, dtype="bf16")
    layer.requires_grad_(False)
    assert_matches_reference(layer, random_input(layer, 2, 70), relative_embeddings=table.detach())


def test_results_repeat_bit_for_bit_with_and_without_recomputing(backend):
    layer, table = layer_and_table(backend, dtype="bf16", dropout=0.1)
    x = random_input(layer, 9, 130)
    expected = results_with_table(layer, table, x)
    layer.set_options(gradient_checkpointing=True)
    assert_identical(results_with_table(layer, table, x), expected)


def test_a_nan_stays_in_its_own_sequence(backend):
    layer, table = layer_and_table(backend, dtype="bf16")
    x, starts = random_input(layer, 100), offsets([30, 70], backend)
    expected = results_with_table(layer, table, x, cu_seqlens=starts)
    with torch.no_grad():
        x[30:] = torch.nan
    found = results_with_table(layer, table, x, cu_seqlens=starts)
    assert_identical([one[:30] for one in found[:2]], [one[:30] for one in expected[:2]])


@pytest.mark.filterwarnings("ignore:on the CPU, fp8")
def test_fp8_stays_near_half_precision(device, small_fp8):
    layer, table = layer_and_table(device, dtype="bf16")
    x = random_input(layer, 2, 150)
    expected = results_with_table(layer, table, x)
    layer.set_options(fp8=True)
    for ours, wanted in zip(results_with_table(layer, table, x), expected, strict=True):
        assert (ours.float() - wanted.float()).norm() < 0.2 * wanted.float().norm()


def test_compiled(device):
    layer, table = layer_and_table(device)
    x, compiled = random_input(layer, 2, 21), torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_to_rounding(results_with_table(compiled, table, x), results_with_table(layer, table, x), x.dtype)


def test_an_empty_batch_gives_gradients_of_zero(device):
    layer, table = layer_and_table(device)
    assert not any(result.any() for result in results_with_table(layer, table, random_input(layer, 0, 5)))


def test_a_table_that_does_not_fit_is_refused():
    layer, table = layer_and_table("cpu")
    x = random_input(layer, 1, 3)
    with pytest.raises(TypeError, match=r"needs relative_embeddings, a tensor of \[32, 128\]"):
        results_of(layer, x)
    with pytest.raises(ValueError, match=r"must be \[32, 128\]; got \[31, 128\]"):
        layer(x, relative_embeddings=table[1:])
    with pytest.raises(ValueError, match="need a layer with max_relative_positions"):
        make_layer()(x, relative_embeddings=table)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"position_buckets": 8}, "None without max_relative_positions"),
        ({"position_buckets": 64, "max_relative_positions": 20}, "position_buckets must be from 2 to"),
        ({"max_relative_positions": 20, "rotary_theta": 100}, "None beside rotary_theta"),
    ],
)
def test_settings_that_do_not_fit_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        bert_engine.create_layer({"hidden_size": 64, "heads": 4, **fields})
