"""A batch that waits for the host takes fewer launches and allocations, and gives the same results."""

import copy

import pytest
import torch

import engine
from tests.accuracy import GRADIENT_FACTOR, assert_as_accurate_as_torch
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


@pytest.mark.parametrize("tied", [False, True])
def test_gradients_add_up_in_an_engine_even_for_weights_tied_within_a_layer(backend, tied):
    layer = make_layer(backend, 136, heads=1, intermediate_size=136)
    if tied:
        layer.inter_w = layer.output_w = layer.attn_ow
    plain, exact, parts = copy.deepcopy(layer), copy.deepcopy(layer), torch.randn(2, 3, 50, 136, device=backend)
    trainer = engine.initialize(layer, {"device": backend, "precision": "bf16", "accumulation_steps": 2})
    for x in parts:
        trainer.backward(trainer(x).float().sin().mean())
        (exact(x).sin().mean() / 2).backward()
        with torch.autocast(backend.type, torch.bfloat16):
            loss = plain(x).float().sin().mean() / 2
        loss.backward()
    for ours, theirs, truth in zip(layer.parameters(), plain.parameters(), exact.parameters(), strict=True):
        assert_as_accurate_as_torch(ours.grad, theirs.grad, truth.grad.double(), GRADIENT_FACTOR)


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
