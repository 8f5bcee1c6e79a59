"""What only a GPU can get wrong: tiles, plans, streams, graphs and 64-bit offsets."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bert_engine
from bert_engine.native.toolchain import find_compiler
from bert_engine.ops.amp import ParameterBuffers, use_buffers
from tests.ops.reference import KINDS, assert_matches_reference, assert_same, results, two_layers

pytestmark = pytest.mark.gpu
kinds = pytest.mark.parametrize("op", KINDS.values(), ids=KINDS)


def half_arguments(op, rows=1000, features=(264, 1032, 136)):
    return op.arguments((rows,), features, "cuda", torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["gelu", "swiglu"])
@pytest.mark.parametrize(
    "rows, features",
    [(1, (8, 8, 8)), (193, (64, 128, 64)), (385, (328, 264, 72)), (2500, (136, 4360, 392)), (40_001, (72, 520, 8))],
)
def test_partial_tiles_and_many_tiles(name, rows, features, dtype):
    op = two_layers(name)
    assert_matches_reference(op, op.arguments((rows,), features, "cuda", dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rows, features", [(30_001, (520, 0, 776)), (16_379, (1016, 0, 1016))])
def test_large_shallow_products(rows, features, dtype):
    op = KINDS["dense"]
    assert_matches_reference(op, op.arguments((rows,), features, "cuda", dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_member_of_a_bucket_of_token_counts(dtype):
    op = KINDS["dense"]
    for rows in [*range(1, 20), 128, 129, 143, 961, 1023, 1024, 1025, 15361, 16383]:
        assert_matches_reference(op, op.arguments((rows,), (256, 0, 384), "cuda", dtype))


@kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_repeat_bit_for_bit(op, dtype):
    arguments = op.arguments((9000,), (264, 1032, 136), "cuda", dtype)
    first = results(op.ours, arguments)
    for _ in range(3):
        assert_same(results(op.ours, arguments), first)


def test_timed_algorithms_add_once_and_reach_nobody_else():
    options = {"hidden_size": 384, "heads": 6, "attn_dropout_ratio": 0, "hidden_dropout_ratio": 0}
    default, timed = (bert_engine.create_layer({**options, "test_gemm": flag}).cuda() for flag in (False, True))
    timed.load_state_dict(default.state_dict())
    x, d_output = torch.randn(2, 111, 21, 384, device="cuda")  # short, so that the attention repeats too

    def gradients_added_to_ones(layer):
        sums = {id(parameter): torch.ones_like(parameter) for parameter in layer.parameters()}
        with use_buffers({key: ParameterBuffers(None, into) for key, into in sums.items()}):
            layer(x).backward(d_output)
        return list(sums.values())

    before = gradients_added_to_ones(default)
    torch.testing.assert_close(gradients_added_to_ones(timed), before, rtol=1e-3, atol=1e-3)
    assert_same(gradients_added_to_ones(default), before)


def test_fp32_follows_the_tf32_setting(monkeypatch):
    op = KINDS["dense"]
    arguments = op.arguments((512,), (512, 0, 512), "cuda")
    exact = op.reference(*(argument.double() for argument in arguments))
    errors = {}
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors[precision] = (op.ours(*arguments) - exact).abs().max()
    assert errors["ieee"] < 1e-4 < errors["tf32"] < 1e-1


@kinds
def test_threads_on_streams_of_their_own(op):
    def on_a_side_stream(arguments):
        with torch.cuda.stream(torch.cuda.Stream()):
            fresh = [argument.detach().requires_grad_() for argument in arguments]
            found = results(op.ours, fresh)
        torch.cuda.synchronize()
        return found

    jobs = [half_arguments(op, rows) for rows in (700, 1100, 1900, 3100)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert_same(list(pool.map(on_a_side_stream, jobs)), [results(op.ours, job) for job in jobs])


@kinds
def test_a_cuda_graph_replays_on_new_values(op):
    arguments = half_arguments(op, rows=5000)
    d_output = torch.randn(5000, 136, device="cuda", dtype=torch.bfloat16)
    results(op.ours, arguments, d_output)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(op.ours, arguments, d_output)
    arguments[0].detach().normal_()
    graph.replay()
    assert_same(captured, results(op.ours, arguments, d_output))


@pytest.mark.slow
@pytest.mark.parametrize("hopper", ["0", "1"])
def test_more_than_2_to_the_31_elements(hopper, monkeypatch):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    monkeypatch.setenv("BERT_ENGINE_HOPPER", hopper)
    op, rows, last = two_layers("gelu"), 2**19 + 200, slice(-100, None)
    x, *parameters = half_arguments(op, rows, (16, 4096, 16))

    def at_the_end(tail, *parameters):
        return op.ours(torch.cat([x.detach()[: last.start], tail]), *parameters)[last]

    assert_matches_reference(op, [x.detach()[last].requires_grad_(), *parameters], ours=at_the_end)


def test_a_failed_cublas_call_is_an_error(tmp_path):
    """A library that is loaded first stands in for cuBLASLt's product, and answers CUBLAS_STATUS_EXECUTION_FAILED."""
    (tmp_path / "fails.cpp").write_text('extern "C" int cublasLtMatmul() { return 13; }')
    subprocess.run([*find_compiler(), "-shared", "-fPIC", "fails.cpp", "-o", "fails.so"], cwd=tmp_path, check=True)
    program = "import bert_engine, torch; bert_engine.FusedDense(8, 8).cuda()(torch.ones(4, 8, device='cuda'))"
    environment = {**os.environ, "LD_PRELOAD": str(tmp_path / "fails.so")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "RuntimeError: cuBLASLt failed in a matrix product" in done.stderr
