"""Both of the CPU's matrix products, whichever this processor takes by default."""

import pytest
import torch

import bert_engine
from tests.layer import reference as layers
from tests.ops.reference import KINDS, assert_matches_reference, assert_same, results

DENSE = KINDS["dense"]
# Rows, inputs and outputs on both sides of a tile, a strip and a block.
SIZES = [(2, 1, 1), (5, 7, 15), (6, 8, 16), (7, 17, 33), (48, 256, 256), (49, 257, 255), (530, 523, 291)]


@pytest.fixture(params=["own", "torch"], autouse=True)
def product(request, monkeypatch):
    monkeypatch.setenv("BERT_ENGINE_CPU_GEMM", request.param)
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def dense_arguments(rows, inputs, outputs, dtype=torch.float32):
    return DENSE.arguments((rows,), (inputs, outputs, outputs), torch.device("cpu"), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_all_three_forms_are_as_accurate_as_torch(sizes, dtype):
    assert_matches_reference(DENSE, dense_arguments(*sizes, dtype))


@pytest.mark.parametrize("causal", [False, True])
def test_a_layer_with_sequences_of_several_blocks_matches_float64(causal):
    layer = layers.make_layer(torch.device("cpu"), hidden_size=134, heads=2, dtype="fp32", dropout=0.1)
    lengths = [1, 300, 145]
    x = layers.random_input(layer, sum(lengths))
    layers.assert_matches_reference(layer, x, cu_seqlens=layers.offsets(lengths, x.device), causal=causal)


def test_a_nan_stays_in_its_row_and_leaves_no_trace():
    x, weight, bias = dense_arguments(50, 40, 37)
    clean = bert_engine.fused_dense_function(x, weight, bias)
    spoilt = bert_engine.fused_dense_function(x.index_fill(0, torch.tensor([3]), torch.nan), weight, bias)
    assert spoilt[3].isnan().all()
    assert_same(spoilt[4:], clean[4:])
    assert_same(bert_engine.fused_dense_function(x, weight, bias), clean)


@pytest.mark.parametrize("product", ["own"], indirect=True)
@pytest.mark.parametrize("threads", [2, 7])
def test_the_number_of_threads_changes_no_bit(threads, set_threads):
    arguments = dense_arguments(*SIZES[-1])
    set_threads(1)
    alone = results(DENSE.ours, arguments)
    set_threads(threads)
    assert_same(results(DENSE.ours, arguments), alone)


@pytest.mark.parametrize("product", ["mkl"], indirect=True)
def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match="BERT_ENGINE_CPU_GEMM must be own or torch; got mkl"):
        DENSE.ours(*dense_arguments(4, 4, 4))
