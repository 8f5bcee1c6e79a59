"""Some rows of a layer's output, as a model's last layer gives them, and their gradients."""

import random

import pytest
import torch

from tests.layer.reference import (
    MODERN,
    assert_identical,
    assert_same_to_rounding,
    make_layer,
    offsets,
    random_adapter,
    random_input,
    results_of,
)
from tests.layer.test_drawn import TARGETS, draw_fields
from tests.layer.test_heads import QWEN

LENGTHS, ROWS = [5, 0, 70, 1, 33], [0, 5, 5, 75, 108, 3, *range(20, 60, 3)]


def batch_on(device):
    return torch.tensor(ROWS, device=device), {"cu_seqlens": offsets(LENGTHS, device)}


def of_whole_output(layer, rows):
    return lambda *given, **named: layer(*given, **named)[rows]


def assert_as_accurate_as_the_whole_output(layer, exact_layer, adapters=(), output_slack=1e-5):
    """Both are measured against the layer in fp32, under the same dropout."""
    x, (rows, batch) = random_input(layer, sum(LENGTHS)), batch_on(layer.attn_qkvw.device)
    batch["adapters"] = adapters
    exact_layer.load_state_dict(layer.state_dict())
    exact = results_of(
        exact_layer, x.detach().float().requires_grad_(), run=of_whole_output(exact_layer, rows), **batch
    )
    whole = results_of(layer, x, run=of_whole_output(layer, rows), **batch)
    alone = results_of(layer, x, rows=rows, **batch)
    assert [(one.shape, one.dtype) for one in alone] == [(one.shape, one.dtype) for one in whole]
    for index, (ours, theirs, wanted) in enumerate(zip(alone, whole, exact, strict=True)):
        slack = max(1e-5, torch.finfo(layer.attn_qkvw.dtype).eps) if index else output_slack
        assert (ours.float() - wanted).norm() <= 2 * (theirs.float() - wanted).norm() + slack * wanted.norm()


@pytest.mark.parametrize("seed", range(40))
def test_they_are_as_accurate_as_those_of_the_whole_output(backend, seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    fields = draw_fields(dice)
    layer, exact = make_layer(backend, **fields), make_layer(backend, **fields | {"dtype": "fp32"})
    layer.set_options(gradient_checkpointing=seed % 4 == 0)
    adapters = [random_adapter(layer, target, 8, 0.1) for target in dice.sample(TARGETS, seed % 3)]
    assert_as_accurate_as_the_whole_output(layer, exact, adapters)


@pytest.mark.filterwarnings("ignore:on the CPU, fp8")
@pytest.mark.usefixtures("small_fp8")
@pytest.mark.parametrize("saving", [False, True])
@pytest.mark.parametrize(
    "layout", [{"dropout": 0.1}, MODERN, QWEN | {"head_size": 128}], ids=["bert", "modern", "qwen"]
)
def test_in_fp8_too(device, layout, saving):
    fields = layout | {"normalize_invertible": saving, "gelu_checkpoint": saving}
    layer = make_layer(device, **fields | {"dtype": "bf16", "fp8": True})
    assert_as_accurate_as_the_whole_output(layer, make_layer(device, **fields | {"dtype": "fp32"}), output_slack=0)


def test_a_forward_without_gradients_has_the_same_dropout(device):
    layer, (rows, batch) = make_layer(device, dropout=0.1, dtype="bf16"), batch_on(device)
    x, batch["dropout_key"] = random_input(layer, sum(LENGTHS)), torch.tensor([5], device=device)
    with torch.no_grad():
        output = layer(x, rows=rows, **batch)
    assert_identical([output], [layer(x, rows=rows, **batch)])


def test_a_compiled_layer_gives_them_too(device):
    layer, (rows, batch) = make_layer(device), batch_on(device)
    x, batch["max_seqlen"] = random_input(layer, sum(LENGTHS)), max(LENGTHS)
    compiled = results_of(layer, x, run=torch.compile(layer, fullgraph=True, backend="aot_eager"), rows=rows, **batch)
    assert_same_to_rounding(compiled, results_of(layer, x, rows=rows, **batch), x.dtype)


def test_a_dense_batch_is_refused(device):
    layer = make_layer(device)
    with pytest.raises(ValueError, match="token of a packed batch"):
        layer(random_input(layer, 2, 9), rows=torch.tensor([1], device=device))


def test_numbers_may_be_int32_and_a_mask_is_refused(device):
    layer, (rows, batch) = make_layer(device), batch_on(device)
    x = random_input(layer, sum(LENGTHS))
    assert_identical([layer(x, rows=rows.int(), **batch)], [layer(x, rows=rows, **batch)])
    with pytest.raises(ValueError, match=r"rows must be .* of torch.int64"):
        layer(x, rows=x[:, 0] > 0, **batch)
