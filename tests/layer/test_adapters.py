"""LoRA inside the layer."""

import pytest
import torch

from bert_engine.ops.amp import ParameterBuffers, use_buffers
from tests.layer.reference import (
    MODERN,
    assert_identical,
    assert_matches_reference,
    assert_same_to_rounding,
    make_layer,
    random_adapter,
    random_input,
)

APART = ["query", "key", "value", "attention_output", "gate", "up", "output"]
FUSED = ["qkv", "attention_output", "intermediate", "output"]


def tensors_of(adapters):
    return [tensor for adapter in adapters for tensor in (adapter.a, adapter.b)]


def results_with(run, x, adapters):
    torch.manual_seed(1)
    output = run(x, adapters=adapters)
    wanted = [tensor for tensor in (x, *tensors_of(adapters)) if tensor.requires_grad]
    return [output, *torch.autograd.grad(output.float().sin().sum(), wanted)]


@pytest.mark.parametrize("target", [*APART, "qkv", "intermediate"])
def test_each_target_alone_on_a_frozen_layer(backend, dtype, target):
    layer = make_layer(backend, dtype=dtype, activation="geglu" if target in ("gate", "up") else "gelu")
    x = random_input(layer.requires_grad_(False), 2, 21).detach()
    assert_matches_reference(layer, x, adapters=[random_adapter(layer, target, 16)])


@pytest.mark.parametrize("targets", [APART, FUSED, APART + FUSED], ids=["apart", "fused", "both"])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("fields", [{"activation": "swiglu"}, {**MODERN, "input_norm": False}], ids=["bert", "modern"])
def test_many_of_unequal_ranks_beside_trained_weights(backend, dtype, targets, dropout, fields):
    layer = make_layer(backend, dtype=dtype, **fields)
    adapters = [random_adapter(layer, target, 1 + 3 * i, dropout * (i != 1)) for i, target in enumerate(targets)]
    assert_matches_reference(layer, random_input(layer, 2, 21), adapters=adapters)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [32, 100])
def test_batches_large_enough_for_the_hopper_gemm(batch):
    layer = make_layer("cuda", 768, 12, dtype="bf16", **MODERN).requires_grad_(False)
    adapters = [random_adapter(layer, target, 16) for target in APART]
    assert_matches_reference(layer, random_input(layer, batch, 120), adapters=adapters)


def test_explain_says_that_an_adapter_keeps_the_activation_out_of_the_gemm(device):
    layer = make_layer(device, dtype="bf16")
    assert "since an adapter" in layer.explain(
        random_input(layer, 1, 4), adapters=[random_adapter(layer, "intermediate")]
    )


def test_eval_has_no_adapter_dropout(device):
    layer = make_layer(device).eval()
    x, adapter = random_input(layer, 2, 9), random_adapter(layer, "value", dropout=0.5)
    assert_identical([layer(x, adapters=[adapter])], [layer(x, adapters=[adapter._replace(dropout=0)])])


def test_an_update_too_small_for_the_bf16_weight_still_counts(device):
    layer = make_layer(device, dtype="bf16", **MODERN)
    layer.output_w.detach().fill_(1)[:, ::2] = -1
    layer.inter_w.detach().view(2, -1, 128)[:, 1::2] = layer.inter_w.detach().view(2, -1, 128)[:, ::2]  # so they cancel
    x, adapter = random_input(layer, 2, 9), random_adapter(layer, "output")._replace(scale=1e-3)
    assert torch.equal((layer.output_w + adapter.scale * adapter.b @ adapter.a).bfloat16(), layer.output_w)
    small, large = (layer(x, adapters=[adapter._replace(scale=scale)]) - layer(x) for scale in (1e-3, 1))
    assert (1e3 * small - large).norm() < 0.1 * large.norm()


@pytest.mark.parametrize("option", ["gelu_checkpoint", "normalize_invertible", "gradient_checkpointing", "compiled"])
def test_options_and_compilation_leave_the_results_alone(device, repeatable, option):
    layer = make_layer(device, pre_layer_norm=True).requires_grad_(False)
    x, adapters = random_input(layer, 2, 21), [random_adapter(layer, target, dropout=0.1) for target in FUSED]
    expected = results_with(layer, x, adapters)
    if option == "compiled":
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    else:
        layer.set_options(**{option: True})
    assert_same_to_rounding(results_with(layer, x, adapters), expected, x.dtype)


def test_any_one_gradient_alone(device):
    layer = make_layer(device, activation="geglu").requires_grad_(False)
    x, adapters = random_input(layer, 2, 9).detach(), [random_adapter(layer, target) for target in APART]
    tensors = tensors_of(adapters)
    for chosen, expected in zip(tensors, results_with(layer, x, adapters)[1:], strict=True):
        for tensor in tensors:
            tensor.requires_grad_(tensor is chosen)
        assert_same_to_rounding(results_with(layer, x, adapters)[1:], [expected], x.dtype)


def test_gradients_are_added_into_lent_buffers(device):
    layer = make_layer(device, dtype="bf16", activation="geglu").requires_grad_(False)
    x, adapters = random_input(layer, 2, 9).detach(), [random_adapter(layer, target) for target in APART]
    buffers = {id(tensor): torch.ones_like(tensor) for tensor in tensors_of(adapters)}
    with use_buffers({key: ParameterBuffers(None, buffer) for key, buffer in buffers.items()}):
        layer(x, adapters=adapters).float().sin().sum().backward()
    assert all(tensor.grad is None for tensor in tensors_of(adapters))
    expected = [gradient + 1 for gradient in results_with(layer, x, adapters)[1:]]
    assert_same_to_rounding(buffers.values(), expected, torch.float32)


def test_frozen_weights_take_no_product(monkeypatch):
    monkeypatch.setenv("BERT_ENGINE_CPU_GEMM", "torch")  # which the profiler sees
    layer = make_layer().requires_grad_(False)
    output = layer(random_input(layer, 2, 9), adapters=[random_adapter(layer, name) for name in ("query", "value")])
    with torch.profiler.profile() as profile:
        output.sum().backward()
    assert sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events()) == 4 + 4  # inputs, adapters


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "dense"}, "must be one of qkv, query.*got 'dense'"),
        ({"target": "gate"}, "half of inter_w needs a gated activation"),
        ({"target": "qkv"}, r"attn_qkvw must be \[rank, 16\] and \[48, rank\]; got \[4, 16\] and \[16, 4\]"),
        ({"a": torch.ones(3, 16)}, r"got \[3, 16\] and \[16, 4\]"),
        ({"a": torch.ones(4, 16, device="meta")}, "an adapter on meta"),
        ({"b": None}, "two tensors; got Tensor and NoneType"),
        ({"dropout": 1.0}, "below 1; got 1.0"),
    ],
)
def test_a_bad_adapter_is_refused(change, message):
    layer = make_layer(hidden_size=16)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(random_input(layer, 2, 5), adapters=[random_adapter(layer, "query")._replace(**change)])
