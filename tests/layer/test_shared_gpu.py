"""Blocks take their work as they come free, and weight gradients run on a side stream. No bit depends on either."""

import pytest
import torch

from benchmarks.timing import graphed
from bert_engine.native import extension
from tests.layer.reference import (
    MODERN,
    assert_identical,
    assert_matches_reference,
    gradients_of,
    make_layer,
    random_input,
)

pytestmark = pytest.mark.gpu

FIELDS = {"bert": {}, "modern": MODERN, "fp8": {"fp8": True}, "recomputing": {"gelu_checkpoint": True}}


def wide_layer(kind):
    return make_layer("cuda", 1024, heads=16, **{**FIELDS[kind], "intermediate_size": 2048, "dtype": "bf16"})


def step_into(results, layer, x):
    def step():
        output = layer(x)
        results[:] = [output.detach(), *gradients_of(output, layer, x)]

    return step


@pytest.mark.parametrize("kind", ["bert", "modern", "recomputing"])
def test_a_batch_whose_weight_gradients_take_the_side_stream(kind):
    layer = wide_layer(kind)
    assert_matches_reference(layer, random_input(layer, 9, 500))


@pytest.mark.parametrize("rows", [4, 64])
@pytest.mark.parametrize("kind", FIELDS)
@pytest.mark.filterwarnings("ignore:fp8 speeds up")
def test_graphs_that_run_at_the_same_time_give_the_bits_of_eager_calls(kind, rows):
    if kind == "fp8" and not extension().uses_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    layer, expected, found = wide_layer(kind), [[], []], [[], []]
    inputs = [random_input(layer, rows, length) for length in (128, 120)]
    for results, x in zip(expected, inputs, strict=True):
        step_into(results, layer, x)()
    replays = [graphed(step_into(results, layer, x)) for results, x in zip(found, inputs, strict=True)]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for _ in range(3):
        torch.cuda.synchronize()
        for stream, replay in [*zip(streams, replays, strict=True)] * 4:
            with torch.cuda.stream(stream):
                replay()
        torch.cuda.synchronize()
        for results, alone in zip(found, expected, strict=True):
            assert_identical(results, alone)
