"""Shapes, masks and options drawn at random, against the reference."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR
from tests.layer.reference import beside_reference, make_layer, offsets, random_adapter, random_input

FLAGS = (
    "pre_layer_norm",
    "gelu_checkpoint",
    "normalize_invertible",
    "attention_bias",
    "mlp_bias",
    "norm_bias",
    "input_norm",
    "fp32_residual",
)
# Around the sides of the kernels' tiles.
LENGTHS = st.integers(1, 40) | st.sampled_from([63, 64, 65, 127, 128, 129, 257])


@st.composite
def layer_fields(draw):
    heads, head_size = draw(st.integers(1, 3)), draw(st.sampled_from([64, 8, 32]) | st.integers(7, 70))
    return {
        "hidden_size": heads * head_size,
        "heads": heads,
        "intermediate_size": draw(st.sampled_from([64, 256]) | st.integers(1, 100)),
        "dtype": draw(st.sampled_from(["fp32", "fp16", "bf16"])),
        # Those with a kink are left out: one rounding across it changes a gradient by far more than a rounding.
        "activation": draw(st.sampled_from(["gelu", "gelu_tanh", "silu", "swiglu", "geglu"])),
        "attn_dropout_ratio": draw(st.sampled_from([0, 0.1, 0.5])),
        "hidden_dropout_ratio": draw(st.sampled_from([0, 0.1])),
        "rates": {"activation_dropout": draw(st.sampled_from([0, 0, 0.2]))},
        "norm": draw(st.sampled_from(["layer", "rms"])),
        "rotary_theta": None if head_size % 2 else draw(st.sampled_from([10000, 160000, None])),
        "window": draw(st.sampled_from([None, None, 1, 7, 63, 64, 65, 300])),
        **{flag: draw(st.booleans()) for flag in FLAGS},
    }


def draw_batch(draw, layer, device):
    x, arguments = draw_tokens(draw, layer, device)
    if layer.config.rotary_theta and draw(st.booleans()):
        arguments["positions"] = torch.randint(8192, x.shape[:-1], device=device)
    targets = ["qkv", "query", "key", "value", "attention_output", "intermediate", "output"]
    targets += ["gate", "up"] if "glu" in layer.config.activation else []
    drawn = st.tuples(st.sampled_from(targets), st.sampled_from([1, 8, 12]), st.sampled_from([0, 0, 0.1]))
    arguments["adapters"] = [random_adapter(layer, *one) for one in draw(st.just([]) | st.lists(drawn, max_size=5))]
    return x, arguments


def draw_tokens(draw, layer, device):
    arguments = {"causal": draw(st.booleans())}
    kind = draw(st.sampled_from(["none", "keys", "packed", "bool", "bias", "learned"]))
    if kind == "packed":
        lengths = draw(st.lists(LENGTHS | st.just(0), min_size=1, max_size=4))
        return random_input(layer, sum(lengths)), {**arguments, "cu_seqlens": offsets(lengths, device)}
    batch, length = draw(st.integers(1, 3)), draw(LENGTHS)
    x = random_input(layer, batch, length)
    if kind == "keys":
        arguments["attention_mask"] = torch.rand(batch, length, device=device) < draw(st.sampled_from([0.1, 0.8]))
    elif kind != "none":
        shape = [draw(st.sampled_from([size, 1])) for size in (batch, layer.config.heads, length)]
        bias = torch.randn(*shape, length).to(layer.attn_qkvw)
        arguments["attention_mask"] = bias > -0.5 if kind == "bool" else bias.requires_grad_(kind == "learned")
    return x, arguments


@settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(fields=layer_fields(), recompute=st.booleans(), data=st.data())
def test_matches_the_reference(backend, fields, recompute, data):
    torch.manual_seed(0)
    layer = make_layer(backend, **fields)
    x, arguments = draw_batch(data.draw, layer, backend)
    if "attention: library" in layer.explain(x, **arguments):  # it hides its dropout mask
        layer = make_layer(backend, **{**fields, "attn_dropout_ratio": 0})
    layer.set_options(gradient_checkpointing=recompute)
    # By the norm, and with the small tensors taken together, since the error of a few elements is a matter of luck.
    groups = {}
    for name, *results in beside_reference(layer, x, **arguments):
        row = torch.stack([result.detach().cpu().double().flatten() for result in results])
        groups.setdefault(name if row.shape[1] > 64 else "the small ones", []).append(row)
    for name, rows in groups.items():
        ours, theirs, exact = torch.cat(rows, 1)
        factor, dtype = OUTPUT_FACTOR if name == "output" else GRADIENT_FACTOR, layer.attn_qkvw.dtype
        # For where PyTorch happens to be exact. In fp32 the order of a GPU's long sums counts too.
        rounding = (4 if dtype == torch.float32 else 0.5) * torch.finfo(dtype).eps * exact.norm().clamp(min=1)
        assert (ours - exact).norm() <= factor * (theirs - exact).norm() + rounding, name
