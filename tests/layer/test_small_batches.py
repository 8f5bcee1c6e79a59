"""A batch that waits for the host takes fewer launches and allocations, and gives the same results."""

import pytest
import torch

from bert_engine.ops import amp
from tests.layer.reference import assert_matches_reference, make_layer, random_input


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("options", [{}, {"pre_layer_norm": True, "gelu_checkpoint": True}, {"activation": "swiglu"}])
@pytest.mark.parametrize(("batch", "seq"), [(1, 1), (13, 117), (19, 123), (16, 256), (17, 241)])
def test_partial_tiles_on_both_sides_of_the_limit_for_one_launch(dtype, options, batch, seq):
    layer = make_layer("cuda", 264, heads=3, intermediate_size=1096, dtype=dtype, **options)
    assert_matches_reference(layer, random_input(layer, batch, seq))


@pytest.mark.gpu
def test_a_step_calls_no_library_gemm():
    layer = make_layer("cuda", 768, heads=12, dtype="bf16")
    x = random_input(layer, 16, 128)
    if "Hopper GEMM's epilogue" not in layer.explain(x):
        pytest.skip("needs a Hopper GPU")
    with torch.profiler.profile() as profile:
        layer(x).backward(x.detach())
        torch.cuda.synchronize()
    assert sum("hopper_gemm<" in event.name for event in profile.events()) == 9  # the four weight gradients are one


@pytest.mark.parametrize("tokens", [3, 333])
def test_partial_tiles_are_added_to_an_engines_buffers(device, tokens):
    layer = make_layer(device, 264, heads=3, intermediate_size=1096)
    x, parameters = random_input(layer, 1, tokens), list(layer.parameters())

    def loss():
        with torch.autocast(device.type, torch.bfloat16):
            return layer(x).float().sin().sum()

    before = [torch.randn_like(parameter) for parameter in parameters]
    expected = [old + gradient for old, gradient in zip(before, torch.autograd.grad(loss(), parameters), strict=True)]
    with amp.use_buffers({id(p): amp.ParameterBuffers(None, old) for p, old in zip(parameters, before, strict=True)}):
        loss().backward()
    torch.testing.assert_close(before, expected, rtol=1e-5, atol=1e-5)


def test_gradients_that_share_an_allocation_are_independent(device, tmp_path):
    layer = make_layer(device, 38, heads=2)
    layer(random_input(layer, 2, 5)).sum().backward()
    gradients = [parameter.grad for parameter in layer.parameters()]
    for number, gradient in enumerate(gradients):
        gradient.fill_(number)
    torch.save(gradients, tmp_path / "gradients.pt")
    assert [gradient.unique().tolist() for gradient in torch.load(tmp_path / "gradients.pt")] == [
        [number] for number in range(12)
    ]
