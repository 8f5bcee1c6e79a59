"""Side streams, other GPUs and CUDA graphs."""

import pytest
import torch

import bert_engine
from benchmarks.timing import graphed
from tests.layer.reference import (
    MODERN,
    assert_identical,
    assert_matches_reference,
    assert_same_to_rounding,
    gradients_of,
    make_layer,
    offsets,
    random_input,
    results_of,
)

pytestmark = pytest.mark.gpu


def test_two_streams_share_a_layer(dtype):
    layer = make_layer("cuda", dtype=dtype)
    inputs = [random_input(layer, 16, length) for length in (512, 300)]
    expected = [[tensor.detach() for tensor in results_of(layer, x)] for x in inputs]
    streams, found = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream, x in [*zip(streams, inputs, strict=True)] * 3:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)  # a kernel on another stream would now run before its input is written
            found.append([tensor.detach() for tensor in results_of(layer, x * 1)])
    torch.cuda.synchronize()
    for results, alone in zip(found, expected * 3, strict=True):
        assert_same_to_rounding(results, alone, inputs[0].dtype)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(dtype):
    layer = make_layer("cuda:0", dtype=dtype, hidden_dropout_ratio=0.1)
    for device in ("cuda:0", "cuda:1"):
        assert_matches_reference(layer.to(device), random_input(layer, 2, 70))
    assert torch.cuda.current_device() == 0


def test_a_stack_never_waits_once_its_mask_or_packing_is_known(dtype):
    layer = make_layer("cuda", dtype=dtype, dropout=0.1)
    x, keep = random_input(layer, 2, 70), torch.rand(2, 70, device="cuda").round().long()
    packed, packing = bert_engine.pack(x, keep)
    layer(x, keep)
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = layer(layer(x, keep), keep) + bert_engine.unpack(layer(packed, cu_seqlens=packing.cu_seqlens), packing)
        output.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("layout", ["dense", "padded", "packed"])
@pytest.mark.parametrize("hopper", ["0", "1"])
@pytest.mark.parametrize("options", ["plain", "checkpointed", "modern"])
def test_each_replay_of_a_graph_has_new_dropout_and_new_inputs(monkeypatch, repeatable, dtype, layout, hopper, options):
    monkeypatch.setenv("BERT_ENGINE_HOPPER", hopper)
    rates = {"attn_dropout_ratio": 0.1} if options == "modern" else {"dropout": 0.1}
    layer = make_layer("cuda", dtype=dtype, **(MODERN if options == "modern" else {}), **rates)
    layer.set_options(gradient_checkpointing=options == "checkpointed")
    x, arguments, captured = random_input(layer, 2, 70), {}, []
    if layout == "padded":
        arguments = {"attention_mask": torch.ones(2, 70, device="cuda")}
    if layout == "packed":
        x, arguments = random_input(layer, 140), {"cu_seqlens": offsets([70, 70], "cuda"), "max_seqlen": 128}

    def step():
        output = layer(x, **arguments)
        captured[:] = [output.detach(), *gradients_of(output, layer, x)]

    replay = graphed(step)
    replay()
    first = captured[0].clone()
    replay()
    assert not torch.equal(captured[0], first)

    x.detach().normal_()
    if layout == "padded":
        arguments["attention_mask"][0, 30:] = 0
    if layout == "packed":
        arguments["cu_seqlens"][1] = 25
    layer(random_input(layer, 9, 200))  # the workspace grows, and so moves
    torch.manual_seed(1)
    replay()
    assert_identical(captured, results_of(layer, x, **arguments))


def test_pack_refuses_to_be_captured():
    x = torch.ones(2, 3, 4, device="cuda")
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        bert_engine.pack(x + 1, x[..., 0])
