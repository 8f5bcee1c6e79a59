"""torch.compile, and the torch.library ops that serve it."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import bert_engine
from bert_engine.layer import compiled
from bert_engine.layer.functional import call_of
from tests.layer.reference import (
    MODERN,
    assert_same_to_rounding,
    make_layer,
    offsets,
    random_adapter,
    random_input,
    results_of,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def op_arguments(device, dtype, case):
    flags = {"gelu_checkpoint": True, "normalize_invertible": True, "pre_layer_norm": True} if case == "packed" else {}
    if case == "modern":
        flags = {**MODERN, "input_norm": False}
    # opcheck does not reseed the GPU between its runs, and the library attention draws from that generator.
    layer = make_layer(device, dtype=dtype, hidden_dropout_ratio=0.1, intermediate_size=64, **flags)
    x, parameters, arguments = random_input(layer, 2, 9), layer._weights(), {}
    if case == "packed":
        x, arguments["cu_seqlens"] = random_input(layer, 18), offsets([5, 13], device)
        parameters[:2] = [
            tuple(third.detach().clone().requires_grad_() for third in p.chunk(3)) for p in parameters[:2]
        ]
    if case == "modern":
        arguments["positions"] = torch.arange(3, 12, device=device)
        arguments["adapters"] = [random_adapter(layer, "key", 3, 0.1), random_adapter(layer, "output")]
    if case == "learned bias":
        arguments["attention_mask"] = torch.randn(1, 2, 9, 9).to(x).requires_grad_()
    return layer._handle.text, call_of(layer._handle, parameters, x, training=True, **arguments)


@pytest.mark.parametrize("case", ["dense", "packed", "learned bias", "modern"])
def test_opcheck(device, case):
    config, call = op_arguments(device, "fp32" if device.type == "cpu" and case != "modern" else "bf16", case)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(compiled.layer, (config, True, *call), test_utils=(*checks, "test_aot_dispatch_dynamic"))
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, call)
    torch.library.opcheck(compiled.layer, (config, False, *detached._replace(bias_is_learned=False)), test_utils=checks)
    results = compiled.layer(config, True, *detached)
    wanted = [True, call.bias_is_learned, *[True] * (len(call.parameters) - 1), False]
    backward = (config, torch.randn_like(results[0]), results, wanted, *detached)
    torch.library.opcheck(compiled.layer_backward, backward, test_utils=checks)


def test_opcheck_of_the_mask_op(device):
    torch.library.opcheck(torch.ops.bert_engine.keys_to_keep, (torch.tensor([[1, 0], [2, 1]], device=device).t(),))


@pytest.mark.parametrize("layout", ["dense", "padded", "packed"])
def test_one_compilation_serves_24_layers_and_every_length(device, layout):
    dtype = "fp32" if device.type == "cpu" else "bf16"
    layers = [make_layer(device, 64, 1, dtype=dtype, dropout=0.1, intermediate_size=16) for _ in range(24)]
    counter = CompileCounterWithBackend("aot_eager")
    fast = [torch.compile(layer, backend=counter, fullgraph=True, dynamic=True) for layer in layers]
    for length, (layer, run) in enumerate(zip(layers, fast, strict=True), start=5):
        x, arguments = random_input(layer, 3, length), {}
        if layout == "padded":
            arguments = {"attention_mask": torch.rand(3, length, device=device).round().long()}
        if layout == "packed":
            x = random_input(layer, length + 4)
            arguments = {"cu_seqlens": offsets([4, length], device), "max_seqlen": length}
        assert_same_to_rounding(results_of(layer, x, run=run, **arguments), results_of(layer, x, **arguments), x.dtype)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_inductor_gives_the_eager_results_with_dropout_under_autocast(device, recompute):
    stack = torch.nn.ModuleList(make_layer(device, dropout=0.2) for _ in range(2))
    stack[0].set_options(gradient_checkpointing=recompute)
    x, keep = random_input(stack[0], 2, 21), torch.rand(2, 21, device=device) > 0.2

    def run(x):
        with torch.autocast(device.type, torch.bfloat16):
            return stack[1](stack[0](x, keep), causal=True)

    fast = torch.compile(run, fullgraph=True, options={"fallback_random": True})
    assert_same_to_rounding(results_of(stack, x, run=fast), results_of(stack, x, run=run), torch.bfloat16)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_modern_stack_compiles_for_every_length(device, recompute):
    stack = torch.nn.ModuleList(make_layer(device, 32, **MODERN, input_norm=bool(i), dropout=0.1) for i in range(2))
    stack[1].set_options(gradient_checkpointing=recompute)

    def run(x, positions):
        with torch.autocast(device.type, torch.bfloat16):
            return stack[1](stack[0](x, positions=positions), positions=positions[0])

    fast = torch.compile(run, fullgraph=True, backend="aot_eager", dynamic=True)
    for length, stance in ((9, "default"), (21, "fail_on_recompile")):
        x, positions = random_input(stack[0], 3, length), torch.randint(99, (3, length), device=device)
        expected = results_of(stack, x, positions, run=run)
        with torch.compiler.set_stance(stance):
            assert_same_to_rounding(results_of(stack, x, positions, run=fast), expected, torch.bfloat16)


def test_pack_and_unpack_compile_too(device):
    layer = make_layer(device)
    x, keep = random_input(layer, 3, 9), torch.rand(3, 9, device=device).round().long()

    def run(x):
        packed, packing = bert_engine.pack(x, keep)
        return bert_engine.unpack(layer(packed, cu_seqlens=packing.cu_seqlens, max_seqlen=packing.max_seqlen), packing)

    fast = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_same_to_rounding(results_of(layer, x, run=fast), results_of(layer, x, run=run), x.dtype)


def test_evaluation_and_frozen_weights(device):
    layer = make_layer(device, dropout=0.1).eval()
    fast, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), random_input(layer, 2, 9)
    with torch.no_grad():
        assert torch.equal(fast(x), layer(x))
    layer.attn_qkvw.requires_grad_(False)
    assert_same_to_rounding(results_of(layer, x.detach(), run=fast), results_of(layer, x.detach()), x.dtype)


def test_bad_values_are_refused_in_a_compiled_graph_too():
    layer = make_layer()
    fast = torch.compile(layer, fullgraph=True, backend="eager")
    with pytest.raises(ValueError, match="additive"):
        fast(random_input(layer, 1, 2), torch.tensor([[0.0, -1e4]]))
    with pytest.raises(ValueError, match="must end at the number of tokens"):
        fast(random_input(layer, 5), cu_seqlens=offsets([9], "cpu"))


@pytest.mark.gpu
@pytest.mark.slow
def test_reduce_overhead_has_new_dropout_at_each_replay():
    layer = make_layer("cuda", dtype="bf16", dropout=0.1)
    fast, x, sums = torch.compile(layer, fullgraph=True, mode="reduce-overhead"), random_input(layer, 2, 70), set()
    for _ in range(5):
        sums.add(
            tuple(tensor.float().square().sum().item() for tensor in results_of(layer, x, run=fast, seed=len(sums)))
        )
    assert len(sums) == 5
