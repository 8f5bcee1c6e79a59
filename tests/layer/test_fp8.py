"""The layer's products in FP8."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from bert_engine.layer import compiled, fp8
from bert_engine.layer.eager import back_to_back
from bert_engine.layer.functional import call_of
from bert_engine.native import extension
from bert_engine.ops.amp import ParameterBuffers, use_buffers
from tests.layer.fp8_products import E4M3, E5M2, least_scale, rounded
from tests.layer.reference import (
    MODERN,
    assert_identical,
    beside_reference,
    make_layer,
    offsets,
    random_adapter,
    random_input,
    results_of,
)
from tests.layer.test_drawn import TARGETS, draw_fields, draw_tokens, faults

pytestmark = pytest.mark.usefixtures("small_fp8")
LAYOUTS = pytest.mark.parametrize("layout", [{}, MODERN], ids=["bert", "modern"])


def fp8_layer(device, hidden_size=128, heads=2, **fields):
    return make_layer(device, hidden_size, heads, **{"dtype": "bf16", "fp8": True, **fields})


def error(ours, exact):
    return ((ours.double() - exact).norm() / exact.norm()).item()


def kept_by(layer, x, **arguments):
    """QKV, the attention's output, the activation's slope or input, and each linear op's FP8 operands."""
    call = extension().Call(*call_of(layer._handle, layer._weights(), x, **arguments))
    saved = extension().layer_forward(layer.layer_id, call, True)[1]
    kept = SimpleNamespace(qkv=saved[3], attended=saved[4], wide=saved[10], inputs=[], scales=[], weights=[])
    kept.normed, kept.activated = saved[8], saved[11]
    for step in range(4):
        rows, columns, weight, (scale, *_) = saved[13 + 5 * step : 17 + 5 * step]
        kept.scales.append(rows[:, :1])
        kept.weights.append(weight.view(E4M3).double().T * scale)
        if columns is not None:
            assert not columns[:, len(rows) :].any()
            kept.inputs.append(columns.view(E4M3).double().T[: len(rows)] * rows[:, :1])
    return kept


@pytest.mark.parametrize("size", [(48, 1, 37), (272, 4, 75), pytest.param((768, 48, 341), marks=pytest.mark.gpu)])
def test_each_product_is_that_of_the_rounded_operands(device, size):
    """Step by step, since a bf16 rounding that differs moves an FP8 value by far more than it does a bf16 one."""
    layer = fp8_layer(device if size[0] < 768 else "cuda", size[0], size[0] // 16)
    x = random_input(layer, *size[1:])
    kept = kept_by(layer, x)
    inputs, weights = kept.inputs, kept.weights

    matrices = (layer.attn_qkvw, layer.attn_ow, layer.inter_w, layer.output_w)
    assert_identical(weights, [rounded(matrix, E4M3, by_row=False) for matrix in matrices])
    assert_identical(inputs[:2], [rounded(x.flatten(0, 1), E4M3), rounded(kept.attended, E4M3, scale=kept.scales[1])])
    assert error(kept.qkv, inputs[0] @ weights[0].T + layer.attn_qkvb) < 2**-8
    before = (inputs[2] @ weights[2].T + layer.inter_b).detach().requires_grad_()
    assert error(kept.wide, torch.autograd.grad(F.gelu(before).sum(), before)[0]) < 2**-8
    assert error(inputs[3], F.gelu(before)) < 1.05 * error(rounded(F.gelu(before), E4M3), F.gelu(before))


@pytest.mark.parametrize(("factor", "bias"), [(1, 0), (2**-12, 0), (1, 300)], ids=["serves", "too-large", "too-small"])
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_an_estimated_scale_stays_only_if_it_holds_its_row_closely(device, factor, bias, heads):
    layer = fp8_layer(device, heads=heads, **{**MODERN, "attention_bias": True, "mlp_bias": True})
    with torch.no_grad():
        for weight, offset in ((layer.attn_qkvw, layer.attn_qkvb), (layer.inter_w, layer.inter_b)):
            weight[len(weight) // 2 :] *= factor  # V, and what the gate multiplies
            offset.zero_()[-1] = bias
    kept = kept_by(layer, random_input(layer, 3, 70))
    assert_identical(kept.inputs[1], rounded(kept.attended, E4M3, scale=kept.scales[1]))
    gate, up = kept.wide.float().chunk(2, 1)
    for values, scales in ((kept.attended, kept.scales[1]), ((F.gelu(gate) * up).bfloat16(), kept.scales[3])):
        spare = scales / least_scale(values, E4M3)
        assert spare.min() >= 1 and spare.max() <= 2**8
        assert (spare.median() > 1) == ((factor, bias) == (1, 0))


@pytest.mark.parametrize(("factor", "bias"), [(1, 0), (2**-12, 0), (1, 300)], ids=["serves", "too-large", "too-small"])
@pytest.mark.parametrize("activation", ["gelu", "squared_relu"])
def test_an_activation_beside_dropout_writes_its_own_fp8(device, factor, bias, activation):
    """With an adapter after it, the layer keeps the activation's values."""
    layer = fp8_layer(device, activation=activation, intermediate_size=400, rates={"activation_dropout": 0.2})
    with torch.no_grad():
        layer.inter_w[1:] *= factor  # the first row keeps the weight's range, and its bias shuts it
        layer.inter_b.zero_()[0], layer.inter_b[-1] = -100, bias
    x, call = random_input(layer, 3, 70), {"training": True, "key": torch.tensor([5], device=device)}
    adapter = random_adapter(layer, "output")
    kept, values = kept_by(layer, x, **call), kept_by(layer, x, adapters=[adapter], **call).activated
    assert_identical(kept.inputs[3], rounded(values, E4M3, scale=kept.scales[3]))
    spare = kept.scales[3] / least_scale(values, E4M3)
    assert spare.min() >= 1 and spare.max() <= 2**8
    assert (spare.median() > 1) == ((factor, bias) == (1, 0))


@pytest.mark.parametrize("activation", ["gelu", "squared_relu"])
def test_an_activation_that_is_recomputed_beside_dropout_gives_the_same_bits(device, activation):
    layer = fp8_layer(device, activation=activation, intermediate_size=400, rates={"activation_dropout": 0.2})
    x = random_input(layer, 3, 70)
    kept = results_of(layer, x)
    layer.set_options(gelu_checkpoint=True)
    assert_identical(results_of(layer, x), kept)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_norm_that_is_recomputed_keeps_the_scale_of_each_token(device, adapted):
    """A spike makes a token's scale several times the others', which its share of the weight's gradient would show."""
    layer = fp8_layer(device, pre_layer_norm=True, normalize_invertible=True)
    x = random_input(layer, 3, 70)
    x.detach()[:, ::2, 9] = 30
    assert len(kept_by(layer, x).scales[0].unique()) > 1
    assert not list(faults(layer, x, {"adapters": [random_adapter(layer, "query")] * adapted}))


def test_the_general_attention_writes_its_own_fp8(device):
    layer = fp8_layer(device, 80, 4)
    x = random_input(layer, 3, 70)
    assert "general" in layer.explain(x)
    kept = kept_by(layer, x)
    assert_identical(kept.inputs[1], rounded(kept.attended, E4M3, scale=kept.scales[1]))
    assert not list(faults(layer, x, {}))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("head_size", [20, 24, 48, 64, 136, 144])
def test_a_gradient_that_is_turned_back_apart_is_rounded_whole(device, dtype, head_size):
    """On Hopper these follow the general attention, ours and the library's, in whole packs of 8 pairs and in parts."""
    layer = fp8_layer(device, 4 * head_size, 4, dtype=dtype, rotary_theta=1e4, intermediate_size=64)
    frequencies = torch.rand(head_size // 2, device=device)
    assert not list(faults(layer, random_input(layer, 3, 70), {"frequencies": frequencies}))


@pytest.mark.parametrize("fields", [{}, MODERN], ids=["bert", "modern"])
@pytest.mark.parametrize("hidden", [1040, 2304])
def test_a_norm_that_several_warps_share_finds_its_rows_largest(device, hidden, fields):
    layer = fp8_layer(device, hidden, hidden // 8, **{**fields, "intermediate_size": 64})
    x = random_input(layer, 2, 20)
    kept = kept_by(layer, x, adapters=[random_adapter(layer, "intermediate")])
    assert torch.equal(kept.scales[2].double(), least_scale(kept.normed, E4M3))
    assert not list(faults(layer, x, {}))


@pytest.mark.parametrize("length", [70, 600, 1100])
@pytest.mark.parametrize("theta", [None, 1e4])
@pytest.mark.parametrize("sizes", [(128, 2), (96, 2), (80, 4)], ids=str)
def test_attention_brings_a_gradient_to_tokens_whose_own_is_tiny(device, length, theta, sizes):
    """Their estimated scales are far too small. FP8 costs a token some 13%, and saturation would cost it all."""
    layer = fp8_layer(device, *sizes, pre_layer_norm=True, rotary_theta=theta)
    x = random_input(layer, 1, length)
    d_output = torch.randn_like(x) * 2.0 ** torch.randint(-40, -5, (1, length, 1), device=device).to(x)
    d_output[:, ::32] = torch.randn_like(x[:, ::32])
    (ours,) = torch.autograd.grad(layer(x), x, d_output)
    layer.set_options(fp8=False)
    (half,) = torch.autograd.grad(layer(x), x, d_output)
    assert ((ours - half).float().norm(dim=2) / half.float().norm(dim=2)).max() < 0.5


def test_a_weights_gradient_sums_tokens_of_very_unlike_sizes(device):
    layer = fp8_layer(device, pre_layer_norm=True)
    x = random_input(layer, 3, 211)
    d_output = torch.randn_like(x) * 2.0 ** torch.randint(-30, -10, (3, 211, 1), device=device).to(x)
    (ours,) = torch.autograd.grad(layer(x), layer.output_w, d_output)
    assert error(ours, rounded(d_output.flatten(0, 1), E5M2).T @ kept_by(layer, x).inputs[3]) < 2**-8


@pytest.mark.parametrize("offset", [0, 1])
def test_a_gradient_is_added_to_a_buffer_at_any_address(device, offset):
    layer = fp8_layer(device)
    x, weight = random_input(layer, 2, 50), layer.inter_w
    d_output, buffer = torch.randn_like(x), torch.ones(offset + weight.numel(), device=device)[offset:].view_as(weight)
    (expected,) = torch.autograd.grad(layer(x), weight, d_output)
    with use_buffers({id(weight): ParameterBuffers(None, buffer)}):
        layer(x).backward(d_output)
    assert weight.grad is None and error(buffer - 1, expected.double()) < 2**-8


@pytest.mark.parametrize("seeds", [range(start, start + 15) for start in range(0, 60, 15)], ids=str)
def test_drawn_options_match_a_reference_that_rounds_likewise(device, seeds):
    reports = []
    for seed in seeds:
        dice = random.Random(seed)
        torch.manual_seed(seed)
        heads = dice.randint(1, 4)
        sizes = {"hidden_size": heads * dice.choice([32, 48, 64]), "intermediate_size": dice.choice([80, 256, 400])}
        layer = fp8_layer(
            device, **draw_fields(dice) | sizes | {"heads": heads, "dtype": dice.choice(["bf16", "fp16"])}
        )
        x, arguments = draw_tokens(dice, layer, device)
        if x.numel() < 32 * layer.config.hidden_size or "attention: library" in layer.explain(x, **arguments):
            x, arguments = random_input(layer, 2, 70), {}  # in few tokens, a rounding that falls otherwise is luck
        arguments["adapters"] = [random_adapter(layer, dice.choice(TARGETS)) for _ in range(dice.choice([0, 0, 2]))]
        reports += [f"draw {seed}: {fault}" for fault in faults(layer, x, arguments)]
    assert not reports, "\n".join(reports)


@pytest.mark.parametrize("fields", [{}, MODERN, {**MODERN, "input_norm": False}, {"activation": "squared_relu"}])
def test_matches_the_reference_where_every_kernel_is_fused(device, fields):
    hidden, batch = (768, 40) if device.type == "cuda" else (128, 1)
    layer = fp8_layer(device, hidden, hidden // 64, **fields)
    assert "FP8" in layer.explain(x := random_input(layer, batch, 333))
    assert not list(faults(layer, x, {}))


@LAYOUTS
@pytest.mark.parametrize("exponent", [-40, -20, 14])
def test_the_size_of_a_gradient_changes_no_rounding(device, layout, exponent):
    layer = fp8_layer(device, **layout)
    x = random_input(layer, 2, 50)
    d_output, inputs = torch.randn_like(x), [x, *layer.parameters()]
    usual, sized = (torch.autograd.grad(layer(x), inputs, d_output * factor) for factor in (1, 2.0**exponent))
    assert_identical(sized, [gradient * 2.0**exponent for gradient in usual])


@LAYOUTS
def test_a_text_is_untouched_by_a_spike_in_another(device, layout):
    layer, arguments = fp8_layer(device, **layout), {"cu_seqlens": offsets([40, 30], device)}
    x, sizes = random_input(layer, 70), torch.tensor([1.0] * 40 + [1e4] * 30, device=device)[:, None]
    spiked = (x.detach() * sizes).to(x).requires_grad_()
    (output, d_x, *_), (spiked_output, spiked_d_x, *rest) = (results_of(layer, one, **arguments) for one in (x, spiked))
    assert_identical([spiked_output[:40], spiked_d_x[:40]], [output[:40], d_x[:40]])
    assert all(gradient.isfinite().all() for gradient in rest)


@LAYOUTS
def test_outliers_in_the_weights_are_not_cut_off(device, layout):
    layer = fp8_layer(device, **layout)
    x = random_input(layer, 2, 50)
    with torch.no_grad():
        layer.attn_nw[5], layer.inter_w[7, 5] = 30, 4
        layer.inter_w[-1] *= 20
    # Further down, a norm cancels the outliers' gradient, and what is left of it is luck in PyTorch too.
    for name, ours, theirs, exact in beside_reference(layer, x):
        if name in ("output", "output_w", "inter_w"):
            assert error(ours, exact) <= 2 * error(theirs, exact), name


@LAYOUTS
def test_zeros_and_an_empty_batch_stay_finite(device, layout):
    layer = fp8_layer(device, **layout)
    for x in (random_input(layer, 2, 9), random_input(layer, 2, 9) * 0, random_input(layer, 0, 9)):
        output = layer(x)
        gradients = torch.autograd.grad(output, [x, *layer.parameters()], torch.zeros_like(output))
        assert output.isfinite().all() and not any(gradient.any() for gradient in gradients)


@LAYOUTS
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_stays_so(device, layout, value):
    layer = fp8_layer(device, **layout)
    x = random_input(layer, 1, 20)
    d_output = torch.randn_like(x)
    d_output[0, 3, 3] = value
    matrices = [parameter for parameter in layer.parameters() if parameter.dim() == 2]
    assert not any(gradient.isfinite().all() for gradient in torch.autograd.grad(layer(x), matrices, d_output))


@LAYOUTS
def test_recompute_changes_no_bit(device, layout):
    layer = fp8_layer(device, dropout=0.1, **layout)
    x = random_input(layer, 3, 50)
    kept = results_of(layer, x)
    layer.set_options(gradient_checkpointing=True)
    assert_identical(results_of(layer, x), kept)
    with torch.no_grad():
        torch.manual_seed(1)
        assert_identical([layer(x)], kept[:1])


def test_a_layer_hands_the_one_below_its_gradient_in_fp8(device):
    below, above = (fp8_layer(device, **MODERN) for _ in range(2))
    x = random_input(below, 2, 50)
    handed = results_of(below, x, run=lambda x: above(below(x)))
    apart = results_of(below, x, run=lambda x: above(below(x) * 1))
    # The one is rounded from fp32 and the other from bf16, which costs less than e5m2's own error.
    assert all(error(ours, theirs.double()) < 0.1 for ours, theirs in zip(handed, apart, strict=True))


@pytest.mark.parametrize("recompute", [False, True])
def test_layers_back_to_back_give_the_same_bits(device, recompute):
    layers = torch.nn.Sequential(*(fp8_layer(device, 320, 5, dropout=0.1) for _ in range(3)))
    for layer in layers:
        layer.set_options(gradient_checkpointing=recompute)
    layers[1].register_forward_hook(lambda layer, inputs, output: output * 3)
    x = random_input(layers[0], 2, 50)
    assert_identical(results_of(layers[0], x, run=back_to_back()(layers)), results_of(layers[0], x, run=layers))


@pytest.mark.parametrize("fields", [{}, MODERN, {"normalize_invertible": True, "gelu_checkpoint": True}])
def test_a_compiled_layer_gives_the_same(device, fields):
    torch.compiler.reset()
    layer = fp8_layer(device, **fields)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (9, 70):
        x = random_input(layer, 2, length)
        assert_identical(results_of(layer, x, run=run), results_of(layer, x))
    call = call_of(layer._handle, layer._weights(), x, adapters=[random_adapter(layer, "key")])
    torch.library.opcheck(compiled.layer, (layer._handle.text, True, *call), test_utils="test_faketensor")


@pytest.mark.parametrize(
    ("fields", "notice"), [({"intermediate_size": 72}, "multiples of 16"), ({"dtype": "fp32"}, "computes in fp32")]
)
def test_a_layer_that_cannot_take_fp8_says_so_once(device, fields, notice):
    layer = fp8_layer(device, **fields)
    x = random_input(layer, 2, 9)
    with pytest.warns(UserWarning, match=notice) as notices:
        results = [results_of(layer, x) for _ in range(2)]
    layer.set_options(fp8=False)
    assert len(notices) == 1
    assert_identical(results[0], results_of(layer, x))


def test_the_cpu_says_that_it_is_not_for_speed():
    layer = fp8_layer("cpu")
    with pytest.warns(UserWarning, match="slower than bf16"):
        layer(random_input(layer, 1, 3))


@pytest.mark.gpu
def test_a_small_call_on_a_gpu_stays_in_bf16(monkeypatch):
    monkeypatch.undo()
    layer = fp8_layer("cuda")
    with pytest.warns(UserWarning, match=f"from {fp8.least_tokens(128, 512):,} tokens"):
        torch.compile(layer, backend="eager", fullgraph=True)(x := random_input(layer, 2, 9))
    assert "FP8" not in layer.explain(x)


@pytest.mark.gpu
def test_a_gpu_without_the_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("BERT_ENGINE_HOPPER", "0")
    layer = fp8_layer("cuda")
    with pytest.raises(ValueError, match=r"compute capability 9\.0"):
        layer(random_input(layer, 2, 9))
