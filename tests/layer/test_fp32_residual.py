"""A residual in fp32 beside half-precision blocks, and the rounded gradient that one layer hands to the next."""

import pytest
import torch

from benchmarks.options import kept_bytes
from tests.layer.reference import MODERN, assert_identical, make_layer, random_input, results_of

pytestmark = pytest.mark.usefixtures("repeatable")


@pytest.mark.parametrize("autocast", [False, True])
def test_small_updates_survive_beside_a_residual_of_30000(backend, autocast):
    exact = make_layer(backend, **MODERN)
    x = random_input(exact, 2, 9).detach()
    x[..., 0] = 30001
    expected = exact(x) - x
    with torch.autocast(backend.type, torch.bfloat16, enabled=autocast):
        output = (exact if autocast else exact.bfloat16())(x)
    assert output.dtype == torch.float32
    assert (output - x - expected).abs().max() < 0.03 * expected.abs().max()


def test_a_half_input_is_widened_and_another_type_refused():
    layer = make_layer(dtype="bf16", **MODERN)
    x = random_input(layer, 2, 9).bfloat16()
    assert_identical([layer(x)], [layer(x.float())])
    with pytest.raises(TypeError, match=r"torch.bfloat16, as the weights are, or torch.float32; got torch.float16"):
        layer(x.half())


def test_bytes_kept_for_each_token_and_hidden_unit(backend):
    layer = make_layer(backend, dtype="bf16", intermediate_size=192, **MODERN)
    x = random_input(layer, 1, 512)
    assert 26 <= kept_bytes(layer, x) / x.numel() <= 26.5


def edit_in_place(h):
    h.register_hook(lambda gradient: gradient.mul_(2))
    return h


def edit_without_a_trace(h):
    h.register_hook(lambda gradient: (gradient.data.mul_(2), None)[1])
    return h


@pytest.mark.parametrize("between", [lambda h: h, edit_in_place, edit_without_a_trace, lambda h: h.mul_(2)])
@pytest.mark.parametrize("skip", [False, True])
def test_the_layer_below_gets_the_gradient_that_autograd_brings(device, between, skip):
    stack = torch.nn.ModuleList(make_layer(device, dtype="bf16", **MODERN) for _ in range(2))
    x = random_input(stack[0], 2, 9)

    def run(x, apart):
        h = between(apart(stack[0](x)))
        return stack[1](h) + h.sin() if skip else stack[1](h)

    assert_identical(results_of(stack, x, lambda h: h, run=run), results_of(stack, x, torch.clone, run=run))


def test_a_rounded_gradient_is_made_only_for_a_layer_right_below():
    stack = torch.nn.Sequential(*(make_layer(dtype="bf16", **MODERN) for _ in range(2)))
    x = random_input(stack[0], 1, 64)

    def held_between_the_layers(apart):
        h = apart(stack[0](x))
        output = stack[1](h).sum()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            gradient = torch.autograd.grad(output, h, retain_graph=True)
        del gradient
        return sum(event.self_cpu_memory_usage for event in profile.events())

    held_between_the_layers(torch.clone)  # so that the workspace has grown
    assert held_between_the_layers(lambda h: h) - held_between_the_layers(torch.clone) == 2 * x.numel()
