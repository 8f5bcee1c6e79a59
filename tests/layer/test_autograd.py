"""Each backward belongs to its own forward, whatever happens between them."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import bert_engine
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

pytestmark = pytest.mark.usefixtures("repeatable")


@pytest.fixture
def layer(backend, fields):
    return make_layer(backend, **fields, dropout=0.1)


def test_two_forwards_of_different_lengths_then_both_backwards(layer):
    inputs = [random_input(layer, 2, 9), random_input(layer, 3, 70)]
    expected, outputs = [results_of(layer, x, seed=seed) for seed, x in enumerate(inputs)], []
    for seed, x in enumerate(inputs):
        torch.manual_seed(seed)
        outputs.append(layer(x))
    for x, output, results in zip(inputs, outputs, expected, strict=True):
        assert_identical([output, *gradients_of(output, layer, x)], results)


def test_one_layer_applied_twelve_times(layer):
    x, copies = random_input(layer, 2, 9), torch.nn.Sequential(*(copy.deepcopy(layer) for _ in range(12)))
    output, d_x, *d_weights = results_of(layer, x, run=torch.nn.Sequential(*[layer] * 12))
    expected = results_of(copies, x)
    assert_identical([output, d_x], expected[:2])
    assert_same_to_rounding(
        d_weights,
        [sum(d.double() for d in expected[2 + i :: len(d_weights)]) for i in range(len(d_weights))],
        layer.inter_w.dtype,
    )


@pytest.mark.parametrize("recompute", [False, True])
def test_an_evaluation_between_forward_and_backward(layer, recompute):
    x = random_input(layer, 2, 21)
    expected = results_of(layer, x)
    layer.set_options(gradient_checkpointing=recompute)
    torch.manual_seed(1)
    output = layer(x)
    with torch.no_grad():
        layer.eval()(random_input(layer, 5, 90))
    assert_identical(gradients_of(output, layer, x), expected[1:])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_inside_torch_checkpoint_with_dropout(layer, use_reentrant):
    x, found = random_input(layer, 2, 21), []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        run(x).square().sum().backward()
        found.append([tensor.grad for tensor in (x, *layer.parameters())])
        x.grad = None
        layer.zero_grad()
    assert_identical(*found)


def test_saved_tensors_may_be_offloaded(layer):
    x = random_input(layer, 2, 21)
    expected = results_of(layer, x)
    with torch.autograd.graph.save_on_cpu():
        assert_identical(results_of(layer, x), expected)


def test_eval_has_no_dropout_and_still_has_gradients(layer):
    x = random_input(layer.eval(), 2, 21)
    state = torch.get_rng_state()
    layer(x)
    assert torch.equal(torch.get_rng_state(), state)
    assert_matches_reference(layer, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [False, True])
def test_the_output_is_the_same_without_grad(layer, mode, training):
    x = random_input(layer.train(training), 2, 21)
    keep = torch.rand(2, 21, device=x.device).round().long()
    with mode():
        torch.manual_seed(1)
        output = layer(x, keep.clone())
    assert not output.requires_grad
    assert_same_to_rounding([output], results_of(layer, x, keep)[:1], layer.inter_w.dtype)


@pytest.mark.parametrize("kind", [{}, {"pre_layer_norm": True}, MODERN, {**MODERN, "input_norm": False}], ids=range(4))
@pytest.mark.parametrize("flags", [False, True])
def test_any_one_gradient_alone_and_any_one_left_out(backend, dtype, kind, flags):
    options = {"gelu_checkpoint": flags, "normalize_invertible": flags, **kind}
    layer = make_layer(backend, dtype=dtype, dropout=0.1, **options)
    x = random_input(layer, 2, 9)
    tensors, expected = [x, *layer.parameters()], results_of(layer, x)[1:]
    for chosen in tensors:
        for alone in (True, False):
            for tensor in tensors:
                tensor.requires_grad_((tensor is chosen) == alone)
            wanted = [gradient for gradient, tensor in zip(expected, tensors, strict=True) if tensor.requires_grad]
            assert_same_to_rounding(results_of(layer, x)[1:], wanted, layer.inter_w.dtype)


def test_gradients_that_nobody_wants_are_not_computed(monkeypatch):
    monkeypatch.setenv("BERT_ENGINE_CPU_GEMM", "torch")  # which the profiler sees
    layer = make_layer()
    x = random_input(layer, 2, 9)

    def products():
        output = layer(x)
        with torch.profiler.profile() as profile:
            gradients_of(output, layer, x)
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())

    everything = products()
    x.requires_grad_(False)
    assert products() == everything - 1
    x.requires_grad_()
    layer.requires_grad_(False)
    assert products() == everything - 4


@pytest.mark.parametrize("recompute", [False, True])
def test_a_second_backward_gives_the_same_gradients(layer, recompute):
    layer.set_options(gelu_checkpoint=recompute, normalize_invertible=recompute, gradient_checkpointing=recompute)
    x = random_input(layer, 2, 21)
    output = layer(x)
    assert_identical(gradients_of(output, layer, x, retain_graph=True), gradients_of(output, layer, x))
    with pytest.raises(RuntimeError, match="second time"):
        gradients_of(output, layer, x)


@pytest.mark.parametrize("of_bias", [False, True])
def test_double_backward_is_refused(of_bias):
    layer = make_layer().requires_grad_(False)
    x, bias = random_input(layer, 1, 4).requires_grad_(not of_bias), torch.randn(1, 2, 4, 4, requires_grad=of_bias)
    source = bias if of_bias else x
    (gradient,) = torch.autograd.grad(layer(x, bias).sum(), source, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (gradient.square().sum() + source.sum()).backward()


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_forward_mode_are_refused_without_grad_too():
    layer = make_layer().requires_grad_(False)
    x = random_input(layer, 1, 4).detach()
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(layer, x)
    with pytest.raises(NotImplementedError, match="forward mode"), forward_ad.dual_level():
        layer(forward_ad.make_dual(x, x))


def test_the_output_may_be_changed_in_place_and_the_output_gradient_is_left_alone(layer):
    x = random_input(layer, 2, 9)
    expected = results_of(layer, x, run=lambda x: layer(x).relu())
    assert_identical(results_of(layer, x, run=lambda x: layer(x).relu_()), expected)
    d_output = torch.ones_like(x)
    layer(x).backward(d_output)
    assert (d_output == 1).all()


def test_a_weight_changed_before_backward_is_noticed():
    layer = make_layer()
    output = layer(random_input(layer, 1, 4))
    layer.inter_w.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_backward_outlives_the_module(device):
    layer = make_layer(device)
    x = random_input(layer, 2, 9)
    expected, output = torch.autograd.grad(layer(x).square().sum(), x), layer(x)
    del layer
    gc.collect()
    assert_identical(torch.autograd.grad(output.square().sum(), x), expected)


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast_with_fp32_parameters(backend, low, half_input):
    layer = make_layer(backend, dropout=0.1)
    layer.load_state_dict({name: value.to(low) for name, value in layer.state_dict().items()})
    x = random_input(layer, 2, 21).detach().to(low).requires_grad_()
    given = x if half_input else x.detach().float().requires_grad_()
    ours = results_of(layer, given, run=torch.autocast(backend.type, low)(layer.forward))
    assert [tensor.dtype for tensor in ours] == [low, given.dtype, *[torch.float32] * 12]
    assert_same_to_rounding(ours, results_of(layer.to(low), x), low)


def test_a_forward_without_grad_and_its_repetition_with_grad_draw_the_same_masks(layer):
    """As gradient caching needs."""
    x = random_input(layer, 2, 21)
    with torch.random.fork_rng([x.device] if x.is_cuda else []), torch.no_grad():
        first = layer(x)
    assert_same_to_rounding([layer(x)], [first], layer.inter_w.dtype)


@pytest.mark.parametrize("source", ["offsets", "pack"])
def test_cu_seqlens_edited_in_place_under_inference_mode(layer, source):
    x = random_input(layer.eval(), 2, 150)
    expected = layer(x.flatten(0, 1), cu_seqlens=offsets([10, 290], x.device))
    with torch.inference_mode():
        rows, packing = bert_engine.pack(x, torch.ones(2, 150))
        cu_seqlens = packing.cu_seqlens if source == "pack" else offsets([150, 150], x.device)
        layer(rows, cu_seqlens=cu_seqlens)
        cu_seqlens[1] = 10
        assert_same_to_rounding([layer(rows, cu_seqlens=cu_seqlens)], [expected], layer.inter_w.dtype)
        with pytest.raises(ValueError, match="at least the longest sequence, 290; got 150"):
            layer(rows, cu_seqlens=cu_seqlens, max_seqlen=150)


def test_two_threads_share_a_layer(layer):
    inputs = [random_input(layer.eval(), 2, length) for length in (40, 9, 70, 21)] * 5
    expected = [results_of(layer, x) for x in inputs]
    with ThreadPoolExecutor(2) as pool:
        for results, alone in zip(pool.map(lambda x: results_of(layer, x), inputs), expected, strict=True):
            assert_same_to_rounding(results, alone, layer.inter_w.dtype)
