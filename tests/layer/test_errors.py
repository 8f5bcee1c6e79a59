"""A bad tensor gets an error that says what was needed and what came."""

import pytest
import torch

from tests.layer.reference import assert_matches_reference, make_layer, offsets, random_input

REFUSED = (ValueError, TypeError)


@pytest.fixture
def layer(device):
    layer = make_layer(device, 16, 2)
    yield layer
    layer = make_layer(device, 16, 2)  # nothing was broken on the way
    assert_matches_reference(layer, random_input(layer, 2, 30))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[..., :8], r"\[batch, seq, 16\].*got \[2, 5, 8\]"),
        (lambda x: x[0], r"\[batch, seq, 16\].*got \[5, 16\]"),
        (lambda x: x[0, 0, 0], r"got \[\]"),
        (lambda x: x.half(), "must be torch.float32.*got torch.float16"),
        (lambda x: x.long(), "must be torch.float32.*got torch.int64"),
        (lambda x: x.to("meta"), "must be on c.*got meta"),
        (lambda x: x.to_sparse(), "plain dense tensor"),
        (lambda x: x.tolist(), "must be a tensor; got list"),
    ],
)
def test_input(layer, change, message):
    for call in (layer, layer.explain):
        with pytest.raises(REFUSED, match=message):
            call(change(random_input(layer, 2, 5)))


def test_float64(layer):
    with pytest.raises(TypeError, match=r"got torch\.float64"):
        layer.double()(random_input(layer, 2, 5))


@pytest.mark.gpu
def test_input_or_mask_on_the_cpu_beside_weights_on_a_gpu():
    layer = make_layer("cuda")
    x = random_input(layer, 2, 5)
    for arguments in ((x.cpu(),), (x, torch.ones(2, 5))):
        with pytest.raises(ValueError, match=r"must be on cuda:0.*got cpu"):
            layer(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w[:-1], r"inter_w must be \[64, 16\]; got \[63, 16\]"),
        (lambda w: w.t(), r"inter_w must be \[64, 16\]; got \[16, 64\]"),
        (lambda w: w.to("meta"), "inter_w on meta"),
        (lambda w: w.long(), "inter_w must be floating-point"),
    ],
)
def test_a_replaced_weight(layer, change, message):
    layer.inter_w = torch.nn.Parameter(change(layer.inter_w.detach()), requires_grad=False)
    with pytest.raises(REFUSED, match=message):
        layer(random_input(layer, 2, 5))


def test_a_weight_whose_data_changes_shape_before_backward(layer):
    output = layer(random_input(layer, 2, 5))
    layer.output_w.data = layer.output_w.data[:3]
    with pytest.raises(ValueError, match=r"output_w must be \[16, 64\]"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(5, 2), r"\[2, 5\] or broadcast to \[2, 2, 5, 5\]; got \[5, 2\]"),
        (torch.ones(2, 5, 5), r"got \[2, 5, 5\]"),
        (torch.ones(2, 3, 5, 5), r"got \[2, 3, 5, 5\]"),
        (torch.ones(2, 1, 1, 5).long(), "bool .keep. or floating-point .added.; got torch.int64"),
        (torch.full((2, 5), -1e4), "cannot hold -10000; an additive"),
        (torch.full((2, 5), torch.nan), "cannot hold nan"),
    ],
)
def test_masks(layer, device, mask, message):
    with pytest.raises(REFUSED, match=message):
        layer(random_input(layer, 2, 5), mask.to(device))


def test_a_mask_is_checked_again_once_it_has_changed(layer, device):
    x, mask = random_input(layer, 2, 5), torch.ones(2, 5, device=device)
    layer(x, mask)
    with pytest.raises(ValueError, match="additive"):
        layer(x, mask.sub_(2))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 4, 11], "must end at the number of tokens, 10; got 11"),
        ([0, 4, 9], "must end at the number of tokens, 10; got 9"),
        ([0], "got 0"),
        ([1, 4, 10], "must start at 0"),
        ([0, 2**40, 10], "never fall"),
        ([0, -3, 10], "never fall"),
        ([0.0, 10.0], "got .2. of torch.float32"),
        ([[0, 10]], r"got \[1, 2\]"),
    ],
)
def test_cu_seqlens_that_does_not_fit(layer, device, values, message):
    with pytest.raises(ValueError, match=message):
        layer(random_input(layer, 10), cu_seqlens=torch.tensor(values, device=device))


def test_arguments_of_packed_and_dense_batches_do_not_mix(layer, device):
    dense, packed, cu_seqlens = random_input(layer, 2, 5), random_input(layer, 10), offsets([3, 7], device)
    for x, arguments, message in [
        (packed, {"cu_seqlens": cu_seqlens, "max_seqlen": 6}, "at least the longest sequence, 7; got 6"),
        (packed, {"cu_seqlens": cu_seqlens, "max_seqlen": 7.5}, "max_seqlen must be an integer; got 7.5"),
        (packed, {"cu_seqlens": cu_seqlens, "attention_mask": dense[..., 0]}, "takes no attention_mask"),
        (packed, {"cu_seqlens": [0, 10]}, "cu_seqlens must be a tensor"),
        (dense, {"cu_seqlens": cu_seqlens}, r"\[tokens, 16\] with cu_seqlens"),
        (dense, {"max_seqlen": 5}, "pass cu_seqlens"),
        (dense, {"causal": cu_seqlens}, "causal must be True or False"),
        (dense, {"attention_mask": [[1] * 5] * 2}, "must be a tensor or None"),
    ]:
        with pytest.raises(REFUSED, match=message):
            layer(x, **arguments)
