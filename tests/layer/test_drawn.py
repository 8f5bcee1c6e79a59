"""Shapes, masks, options and adapters drawn at random, against the reference."""

import random

import torch

from tests.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR
from tests.layer.reference import beside_reference, make_layer, offsets, random_adapter, random_input

DRAWS = 150
FLAGS = (
    "pre_layer_norm", "gelu_checkpoint", "normalize_invertible",
    "attention_bias", "mlp_bias", "norm_bias", "input_norm", "fp32_residual",
)  # fmt: skip
TARGETS = ["qkv", "query", "key", "value", "attention_output", "intermediate", "output"]


def draw_length(dice):
    """Short, or around the side of a kernel's tile."""
    return dice.choice([dice.randint(1, 40), dice.choice([1, 63, 64, 65, 127, 128, 129, 257])])


def draw_fields(dice):
    heads, head_size = dice.randint(1, 3), dice.choice([64, 8, 32, dice.randint(7, 70), 2 * dice.randint(4, 35)])
    return {
        "hidden_size": heads * head_size,
        "heads": heads,
        "intermediate_size": dice.choice([64, 256, dice.randint(1, 100)]),
        "dtype": dice.choice(["fp32", "fp16", "bf16"]),
        # Those with a kink are left out: one rounding across it changes a gradient by far more than a rounding.
        "activation": dice.choice(["gelu", "gelu_tanh", "silu", "swiglu", "geglu"]),
        "attn_dropout_ratio": dice.choice([0, 0.1, 0.5]),
        "hidden_dropout_ratio": dice.choice([0, 0.1]),
        "rates": {"activation_dropout": dice.choice([0, 0, 0.2])},
        "norm": dice.choice(["layer", "rms"]),
        "rotary_theta": None if head_size % 2 else dice.choice([10000, 160000, None]),
        "window": dice.choice([None, None, 1, 7, 63, 64, 65, 300]),
        **{flag: dice.random() < 0.5 for flag in FLAGS},
    }


def draw_tokens(dice, layer, device):
    kind = dice.choice(["none", "keys", "packed", "packed", "bool", "bias", "learned"])
    if kind == "packed":
        lengths = [draw_length(dice) * (dice.random() < 0.8) for _ in range(dice.randint(1, 4))]
        return random_input(layer, sum(lengths)), {"cu_seqlens": offsets(lengths, device)}
    batch, length = dice.randint(1, 3), draw_length(dice)
    x = random_input(layer, batch, length)
    if kind == "none":
        return x, {}
    if kind == "keys":
        return x, {"attention_mask": (torch.rand(batch, length) < dice.choice([0.1, 0.8])).to(device)}
    bias = torch.randn(*(dice.choice([size, 1]) for size in (batch, layer.config.heads, length)), length)
    bias = bias.to(layer.attn_qkvw)
    return x, {"attention_mask": bias > -0.5 if kind == "bool" else bias.requires_grad_(kind == "learned")}


def draw_case(seed, device):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    fields = draw_fields(dice)
    layer = make_layer(device, **fields)
    x, arguments = draw_tokens(dice, layer, device)
    arguments["causal"] = dice.random() < 0.5
    if fields["rotary_theta"] and dice.random() < 0.5:
        arguments["positions"] = torch.randint(8192, x.shape[:-1], device=device)
    targets = TARGETS + ["gate", "up"] * ("glu" in fields["activation"])
    arguments["adapters"] = [
        random_adapter(layer, dice.choice(targets), dice.choice([1, 8, 12]), dice.choice([0, 0, 0.1]))
        for _ in range(dice.choice([0, 0, 0, 1, 2, 5]))
    ]
    if "attention: library" in layer.explain(x, **arguments):  # it hides its dropout mask
        layer = make_layer(device, **{**fields, "attn_dropout_ratio": 0})
    layer.set_options(gradient_checkpointing=dice.random() < 0.5)
    return layer, x, arguments


def faults(layer, x, arguments):
    """By the norm, and with the small tensors taken together, since the error of a few elements is a matter of luck."""
    groups = {}
    for name, *results in beside_reference(layer, x, **arguments):
        row = torch.stack([result.detach().cpu().double().flatten() for result in results])
        groups.setdefault(name if row.shape[1] > 64 else "the small ones", []).append(row)
    for name, rows in groups.items():
        ours, theirs, exact = torch.cat(rows, 1)
        factor, dtype = OUTPUT_FACTOR if name == "output" else GRADIENT_FACTOR, layer.attn_qkvw.dtype
        # For where PyTorch happens to be exact. In fp32 the order of a GPU's long sums counts too.
        rounding = (4 if dtype == torch.float32 else 0.5) * torch.finfo(dtype).eps * exact.norm().clamp(min=1)
        error, torch_error = (ours - exact).norm(), (theirs - exact).norm()
        if not error <= factor * torch_error + rounding:
            yield f"{name} is off by {error:.2g}, in PyTorch by {torch_error:.2g}, of {exact.norm():.2g}"


def test_matches_the_reference(backend):
    reports = []
    for seed in range(DRAWS):
        layer, x, arguments = draw_case(seed, backend)
        if found := list(faults(layer, x, arguments)):
            path = layer.explain(x, **arguments).split("attention: ")[1][:12]
            reports.append(f"draw {seed}, {layer.config.dtype} {list(x.shape)}, {path}: {'; '.join(found[:3])}")
    assert not reports, "\n".join(reports)
