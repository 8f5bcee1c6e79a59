"""The products of Muon's iteration, at sizes that take the Hopper kernel."""

import pytest
import torch

from bert_engine.native import extension

SIZES = [(2, 5, 7), (3, 264, 72), (2, 384, 520), (2, 648, 8), (40, 768, 128), (1, 904, 200)]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("beta", [0, -3])
def test_a_symmetric_product_is_the_whole_one_in_fp32_rounded(device, sizes, transposed, beta):
    count, side, depth = sizes
    count = count if device.type == "cuda" else 1
    a = torch.randn(count, side, depth, device=device).bfloat16()
    a = a.mT.contiguous().mT if transposed else a
    addend = torch.randn(count, side, side, device=device)
    addend = (addend + addend.mT).bfloat16()
    output = torch.full_like(addend, torch.nan)
    extension().symmetric_product(output, a, addend if beta else output, alpha=2, beta=beta)
    exact = 2 * a.double() @ a.double().mT + beta * addend.double()
    torch.testing.assert_close(output.double(), exact, rtol=2**-8, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(3, 264, 72, 520), (30, 1152, 200, 768)], ids=str)
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_large_products_that_are_not_symmetric(sizes, transposed):
    count, rows, inner, columns = sizes
    shapes = {"a": (rows, inner), "b": (inner, columns), "addend": (rows, columns)}
    given = {name: torch.randn(count, *shape, device="cuda").bfloat16() for name, shape in shapes.items()}
    given |= {name: given[name].mT.contiguous().mT for name in transposed}
    extension().batched_product(output := torch.empty_like(given["addend"]), **given, alpha=2, beta=-3)
    exact = 2 * given["a"].double() @ given["b"].double() - 3 * given["addend"].double()
    torch.testing.assert_close(output.double(), exact, rtol=2**-8, atol=1e-3)
