"""Any size, any mask, any strides."""

import pytest
import torch

import bert_engine
from tests.layer.reference import (
    assert_identical,
    assert_matches_reference,
    assert_same_to_rounding,
    make_layer,
    offsets,
    random_input,
    results_of,
)


@pytest.mark.parametrize("length", [1, 21, 197, 513, 2049])
def test_any_length(backend, fields, length):
    layer = make_layer(backend, 64, 1, **fields, hidden_dropout_ratio=0.1)
    assert_matches_reference(layer, random_input(layer, 1 if length > 500 else max(3, 64 // length), length))


@pytest.mark.parametrize(
    ("hidden", "heads", "intermediate"),
    [(32, 4, 128), (52, 2, 75), (160, 2, 64), (800, 1, 8), (100, 5, 400), (256, 4, 128)],
)
@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_any_width(backend, dtype, hidden, heads, intermediate, pre_layer_norm):
    layer = make_layer(
        backend, hidden, heads, intermediate_size=intermediate, dtype=dtype, pre_layer_norm=pre_layer_norm
    )
    assert_matches_reference(layer, random_input(layer, 2, 16))


def test_batch_size_and_max_seq_length_are_no_limit(device, fields):
    layer = make_layer(device, **fields, batch_size=2, max_seq_length=8)
    for shape in ((2, 8), (7, 30), (1, 5)):
        assert_matches_reference(layer, random_input(layer, *shape))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0,)])
def test_no_tokens_give_gradients_of_zero(backend, fields, shape):
    layer = make_layer(backend, **fields, dropout=0.1)
    x = random_input(layer, *shape)
    arguments = {"cu_seqlens": offsets([0, 0], backend)} if len(shape) == 1 else {"attention_mask": x[..., 0].bool()}
    output, d_x, *d_weights = results_of(layer, x, **arguments)
    assert output.shape == d_x.shape == x.shape
    assert_identical(d_weights, map(torch.zeros_like, layer.parameters()))


def keep_mask(device, length=70):
    """Right padding, left padding, holes, and none."""
    position = torch.arange(length, device=device)
    return torch.stack([position < 9, position >= length - 3, position % 3 == 1, position >= 0])


@pytest.mark.parametrize("mask_type", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64])
def test_a_key_mask_of_any_type_and_pattern(backend, fields, mask_type):
    layer = make_layer(backend, **fields)
    assert_matches_reference(layer, random_input(layer, 4, 70), (3 * keep_mask(backend)).to(mask_type))


@pytest.mark.parametrize("value", ["-10000", "minimum", "-inf"])
@pytest.mark.parametrize("causal", [False, True])
def test_additive_masks(backend, dtype, value, causal):
    layer = make_layer(backend, dtype=dtype)
    x, keep = random_input(layer, 4, 70), keep_mask(backend)
    keep[:, 0] |= causal  # so that each query sees a key
    fill = torch.finfo(x.dtype).min if value == "minimum" else float(value)
    assert_matches_reference(layer, x, x.new_zeros(4, 1, 1, 70).masked_fill(~keep[:, None, None], fill), causal=causal)


@pytest.mark.parametrize("shape", [(3, 2, 21, 21), (1, 2, 21, 21), (3, 1, 21, 21), (1, 2, 1, 21), (3, 1, 1, 21)])
@pytest.mark.parametrize("kind", ["bool", "bias", "learned", "learned fp32", "transposed"])
def test_a_mask_of_four_dimensions_broadcasts(backend, dtype, shape, kind):
    layer = make_layer(backend, dtype=dtype)
    x = random_input(layer, 3, 21)
    mask = torch.randn(shape).to(x)
    if kind == "bool":
        mask = mask > -0.5
    if kind == "transposed":
        mask = mask.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    if "learned" in kind:
        mask = (mask.float() if "fp32" in kind else mask).requires_grad_()
    assert_matches_reference(layer, x, mask)


def test_a_mask_that_is_the_same_for_every_key(backend, dtype):
    layer = make_layer(backend, dtype=dtype)
    keep = torch.tensor([True, False, True], device=backend).view(3, 1, 1, 1)
    for mask in (keep, keep.expand(3, 2, 21, 21), keep.log().expand(3, 1, 1, 21)):
        assert_matches_reference(layer, random_input(layer, 3, 21), mask)


def test_a_learned_bias_gets_no_gradient_where_causal_hides_it(backend, dtype):
    layer = make_layer(backend, 64, 1, dtype=dtype)
    x = random_input(layer, 2, 257)
    assert_matches_reference(layer, x, torch.randn(1, 1, 257, 257).to(x).requires_grad_(), causal=True)


def test_an_expanded_bias_gets_its_gradient(device):
    layer = make_layer(device)
    bias = torch.randn(1, 2, 9, 9, device=device, requires_grad=True)
    assert_matches_reference(layer, random_input(layer, 3, 9), bias, lambda x, b: layer(x, b.expand(3, -1, -1, -1)))


@pytest.mark.parametrize("value", ["bool", "-10000", "minimum", "-inf"])
def test_a_row_with_every_key_masked_is_finite_and_leaves_the_others_alone(backend, fields, value):
    layer = make_layer(backend, **fields)
    x, keep = random_input(layer, 4, 70), keep_mask(backend)[:, None, None]

    def results():
        if value == "bool":
            return results_of(layer, x, keep)
        fill = torch.finfo(x.dtype).min if value == "minimum" else float(value)
        return results_of(layer, x, x.new_zeros(keep.shape).masked_fill(~keep, fill))

    before = results()
    keep[0] = False
    after = results()
    assert all(tensor.isfinite().all() for tensor in after)
    assert_same_to_rounding(
        [tensor[1:] for tensor in after[:2]], [tensor[1:] for tensor in before[:2]], layer.inter_w.dtype
    )


def test_causal_rows_that_see_only_padding_attend_to_nothing(backend, fields):
    layer = make_layer(backend, **fields)
    assert_matches_reference(layer, random_input(layer, 4, 70), keep_mask(backend), causal=True)


def test_empty_sequences_in_a_packed_batch(backend, fields):
    layer = make_layer(backend, **fields)
    assert_matches_reference(layer, random_input(layer, 40), cu_seqlens=offsets([0, 23, 0, 0, 17, 0], backend))


@pytest.mark.parametrize("length", [64, 192])
def test_very_negative_scores_with_a_mask(backend, dtype, length):
    layer = make_layer(backend, dtype=dtype)
    layer.attn_qkvb.detach()[:256] = torch.tensor([4.0, -4.0]).repeat_interleave(128)  # scores near -128
    assert_matches_reference(layer, random_input(layer, 4, length), keep_mask(backend, length))


@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_fp16_activations_near_300_do_not_overflow_a_norm(backend, pre_layer_norm):
    layer = make_layer(backend, dtype="fp16", pre_layer_norm=pre_layer_norm)
    for bias in (layer.attn_ob, layer.output_b):
        bias.detach().copy_(300 * torch.randn(128).sign())
    assert_matches_reference(layer, random_input(layer, 2, 20))


STRIDED = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda t: t[:1].expand(t.shape),
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("strided", STRIDED.values(), ids=STRIDED)
def test_strides_of_input_gradient_and_weights_change_nothing(backend, fields, repeatable, strided):
    layer = make_layer(backend, **fields)
    x, d_output = (random_input(layer, 3, 21) for _ in range(2))
    odd = [strided(tensor.detach()) for tensor in (d_output, x, *layer.parameters())]

    def results(d_output, x, *weights):
        names = dict(layer.named_parameters())
        inputs = [tensor.requires_grad_() for tensor in (x, *weights)]
        output = torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)
        return [output, *torch.autograd.grad(output, inputs, d_output)]

    plain = [tensor.clone(memory_format=torch.contiguous_format) for tensor in odd]
    assert_identical(results(*odd), results(*plain))


def test_a_packed_batch_gives_the_rows_of_the_masked_one(backend, dtype):
    layer = make_layer(backend, dtype=dtype)
    x, keep = random_input(layer, 4, 70), keep_mask(backend)

    def through_packing(x):
        packed, packing = bert_engine.pack(x, keep)
        return bert_engine.unpack(layer(packed, cu_seqlens=packing.cu_seqlens, max_seqlen=packing.max_seqlen), packing)

    masked = results_of(layer, x, run=lambda x: layer(x, keep) * keep[..., None])
    assert_same_to_rounding(results_of(layer, x, run=through_packing), masked, layer.inter_w.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("intermediate", "tokens"), [(16384, 2**17 + 512), (8, 2**31 // 384 + 512)])
def test_more_than_2_31_elements_in_one_buffer(intermediate, tokens):
    """In the activations, and in Q, K and V. The last sequences alone get a gradient, so they decide every result."""
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of free GPU memory")
    layer = make_layer("cuda", dtype="bf16", intermediate_size=intermediate)
    before = torch.randn(tokens // 128, 128, 128, device="cuda", dtype=torch.bfloat16)
    assert_matches_reference(layer, random_input(layer, 2, 128), run=lambda x, _: layer(torch.cat([before, x]))[-2:])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("head_size", [64, 128])
def test_a_nan_in_one_sequence_changes_no_bit_of_the_others(backend, packed, head_size, repeatable):
    layer = make_layer(backend, 2 * head_size, heads=2, dtype="bf16")
    x = random_input(layer, 3, 70).detach()
    spoilt = x.clone()
    spoilt[1, 0] = torch.nan

    def of_the_others(x):
        x.requires_grad_()
        y = layer(x.flatten(0, 1), cu_seqlens=offsets([70] * 3, backend)).view_as(x) if packed else layer(x)
        return y[::2], torch.autograd.grad(y, x, x.detach())[0][::2]

    torch.testing.assert_close(of_the_others(spoilt), of_the_others(x), rtol=0, atol=0)
