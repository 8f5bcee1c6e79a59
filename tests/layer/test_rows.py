"""Some rows of a layer's output, as a model's last layer gives them in inference."""

import random

import pytest
import torch

from tests.layer.reference import MODERN, make_layer, offsets, random_adapter, random_input
from tests.layer.test_drawn import TARGETS, draw_fields

LENGTHS, ROWS = [5, 0, 70, 1, 33], [0, 5, 5, 75, 108, 3]


def errors(layer, exact_layer, adapters=()):
    """Returns how far the rows alone, and those of the whole output, are from the layer in fp32."""
    x, rows = random_input(layer, sum(LENGTHS)).detach(), torch.tensor(ROWS, device=layer.attn_qkvw.device)
    batch = {"cu_seqlens": offsets(LENGTHS, rows.device), "adapters": adapters}
    exact_layer.load_state_dict(layer.state_dict())
    with torch.no_grad():
        exact = exact_layer.eval()(x.float(), **batch)[rows]
        alone, whole = layer.infer_rows(x, rows, **batch), layer.eval()(x, **batch)[rows]
    assert alone.dtype == whole.dtype
    return [((one.float() - exact).norm() / exact.norm()).item() for one in (alone, whole)]


@pytest.mark.parametrize("seed", range(24))
def test_they_are_as_accurate_as_those_of_the_whole_output(device, seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    fields = draw_fields(dice)
    layer, exact = make_layer(device, **fields), make_layer(device, **fields | {"dtype": "fp32"})
    adapters = [random_adapter(layer, target, 8, 0.1) for target in dice.sample(TARGETS, seed % 3)]
    alone, whole = errors(layer, exact, adapters)
    assert alone <= 2 * whole + 1e-5


@pytest.mark.usefixtures("small_fp8")
@pytest.mark.parametrize("layout", [{}, MODERN], ids=["bert", "modern"])
def test_in_fp8_too(device, layout):
    layer = make_layer(device, 128, 2, **layout | {"dtype": "bf16", "fp8": True})
    alone, whole = errors(layer, make_layer(device, 128, 2, **layout | {"dtype": "fp32"}))
    assert alone <= 2 * whole
