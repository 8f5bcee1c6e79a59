"""The Hopper and the mma attention, at the lengths where their tiles, runs and relays begin and end."""

import pytest
import torch

from bert_engine.runtime.precision import resolved
from tests.layer.reference import assert_matches_reference, make_layer, offsets, random_input

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, params=["Hopper", "mma"])
def path(request, monkeypatch):
    monkeypatch.setenv("BERT_ENGINE_HOPPER", "1" if request.param == "Hopper" else "0")
    layer = tiled_layer(dtype="fp16")
    if f"attention: {request.param}" not in layer.explain(random_input(layer, 1, 8)):
        pytest.skip("needs a Hopper GPU")


def tiled_layer(heads=2, head_size=64, **fields):
    usual = {"dtype": resolved("auto", torch.device("cuda")), "dropout": 0.1, "intermediate_size": 64}
    return make_layer("cuda", head_size * heads, heads, **usual | fields)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [1, 15, 64, 65, 128, 129, 197, 512, 513, 1100])
def test_dense_lengths(length, causal):
    layer = tiled_layer()
    assert_matches_reference(layer, random_input(layer, 2, length), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("lengths", [[0, 3, 0, 0, 512, 70, 129, 0], [600, 1, 0, 513, 40]], ids=["short", "long"])
def test_ragged_lengths(lengths, dtype, causal):
    layer = tiled_layer(dtype=dtype)
    assert_matches_reference(
        layer, random_input(layer, sum(lengths)), causal=causal, cu_seqlens=offsets(lengths, "cuda")
    )


@pytest.mark.parametrize("rotary_theta", [None, 10000])
@pytest.mark.parametrize("head_size", [32, 64, 128])
def test_sentences(head_size, rotary_theta):
    layer, lengths = tiled_layer(head_size=head_size, rotary_theta=rotary_theta), [0, 1, 16, 17, 64, 0, 33, 5]
    assert_matches_reference(
        layer, random_input(layer, sum(lengths)), cu_seqlens=offsets(lengths, "cuda"), max_seqlen=64
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("head_size", [64, 128])
def test_blocks_that_take_many_items(packed, head_size):
    layer = tiled_layer(heads=768 // head_size, head_size=head_size, dropout=0.0)
    if packed:
        lengths = torch.randint(0, 300, (70,)).tolist()
        assert_matches_reference(layer, random_input(layer, sum(lengths)), cu_seqlens=offsets(lengths, "cuda"))
    else:
        assert_matches_reference(layer, random_input(layer, 70, 150))


@pytest.mark.parametrize("length", [64, 192, 700])
@pytest.mark.parametrize("masked", [-10000.0, torch.finfo(torch.bfloat16).min, -torch.inf])
def test_a_bias_for_each_key_and_head(length, masked):
    layer = tiled_layer()
    bias = torch.randn(3, 2, 1, length, device="cuda", dtype=torch.bfloat16)
    bias[0, :, :, : length - 5] = masked
    bias[1, :, :, ::3] = masked
    assert_matches_reference(layer, random_input(layer, 3, length), bias)


@pytest.mark.parametrize("head_size", [8, 32, 40, 80, 128])
def test_other_head_sizes(head_size):
    layer = tiled_layer(heads=3, head_size=head_size)
    assert_matches_reference(layer, random_input(layer, 2, 150), torch.randn(2, 1, 1, 150, device="cuda").bfloat16())
    assert_matches_reference(layer, random_input(layer, 650), cu_seqlens=offsets([50, 600], "cuda"))
    assert_matches_reference(layer, random_input(layer, 1, 600), causal=True)


@pytest.mark.parametrize("window", [None, 64])
@pytest.mark.parametrize("head_size", [16, 32, 64, 128])
def test_rotation_in_the_epilogues(head_size, window):
    layer = tiled_layer(heads=384 // head_size, head_size=head_size, rotary_theta=10000, window=window)
    assert_matches_reference(layer, random_input(layer, 2, 150))
    x, cu_seqlens = random_input(layer, 753), offsets([50, 0, 700, 3], "cuda")
    assert_matches_reference(layer, x, cu_seqlens=cu_seqlens)
    positions = torch.randint(8192, (len(x),), device="cuda", dtype=torch.int32)
    assert_matches_reference(layer, x, cu_seqlens=cu_seqlens, positions=positions)


@pytest.mark.parametrize(("activation", "inner"), [("geglu", 1152), ("swiglu", 328), ("glu", 8)])
def test_rotated_and_gated_products_of_many_tall_tiles(activation, inner):
    layer = tiled_layer(heads=12, dropout=0.0, rotary_theta=10000, activation=activation, intermediate_size=inner)
    assert_matches_reference(layer, random_input(layer, 67, 187))


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("window", [None, 64])
def test_more_long_sequences_than_there_are_blocks(window, head_size):
    layer = tiled_layer(heads=512 // head_size, head_size=head_size, dropout=0.0, window=window)
    lengths = torch.randint(0, 1400, (30,)).tolist()
    assert_matches_reference(layer, random_input(layer, sum(lengths)), cu_seqlens=offsets(lengths, "cuda"))


def test_scores_that_keep_rising_rescale_the_output():
    layer = tiled_layer(dtype="fp16")
    bias = torch.linspace(0, 60, 400, device="cuda", dtype=torch.float16).view(1, 1, 1, -1)
    assert_matches_reference(layer, random_input(layer, 2, 400), bias)


def test_length_8192():
    layer = tiled_layer(dropout=0.0, dtype="fp16")
    assert_matches_reference(layer, random_input(layer, 1, 8192))


@pytest.mark.parametrize("window", [None, 64, 600])
def test_repeats_bit_for_bit_whichever_block_takes_an_item(window):
    layer = tiled_layer(heads=8, window=window)
    lengths = [2000, *torch.randint(0, 700, (40,)).tolist()]
    x, cu_seqlens = random_input(layer, sum(lengths)), offsets(lengths, "cuda")
    d_output = torch.randn_like(x)

    def results():
        torch.manual_seed(1)
        y = layer(x, cu_seqlens=cu_seqlens)
        return [y, *torch.autograd.grad(y, [x, *layer.parameters()], d_output)]

    first = results()
    for _ in range(5):
        assert all(map(torch.equal, first, results()))
