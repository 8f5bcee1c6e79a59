"""Layers and inputs to test with, and the comparison of our results with PyTorch's."""

import itertools

import torch

import bert_engine
from bert_engine.layer.adapters import Adapter
from bert_engine.ops.dropout import draw_key
from tests.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR, assert_as_accurate_as_torch
from tests.layer.in_pytorch import reference

MODERN = {
    "pre_layer_norm": True,
    "activation": "geglu",
    "attention_bias": False,
    "mlp_bias": False,
    "norm_bias": False,
    "rotary_theta": 10000,
    "window": 5,
    "fp32_residual": True,
}


def make_layer(device="cpu", hidden_size=128, heads=2, dropout=0.0, rates=None, **fields):
    """With random biases and norms, since zeros and ones hide faults, and weights that make attention matter."""
    fields = {"attn_dropout_ratio": dropout, "hidden_dropout_ratio": dropout, **fields}
    config = bert_engine.TransformerConfig(hidden_size=hidden_size, heads=heads, **fields)
    layer = bert_engine.TransformerLayer(config, **(rates or {})).to(device)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if parameter.dim() == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            else:
                parameter.uniform_(-0.4, 0.4).add_(name in ("attn_nw", "norm_w", "qk_nw"))
    return layer


def random_input(layer, *leading):
    config, weight = layer._handle.config, layer.attn_qkvw
    dtype = torch.float32 if config.fp32_residual and config.pre_layer_norm else weight.dtype
    return torch.randn(*leading, config.hidden_size).to(weight.device, dtype).requires_grad_()


def random_adapter(layer, target, rank=4, dropout=0.0):
    """In fp32, and far from zero."""
    config = layer.config
    hidden, inner = config.hidden_size, config.intermediate_size
    rows = {"qkv": len(layer.attn_qkvw), "intermediate": len(layer.inter_w), "gate": inner, "up": inner}
    rows |= zip(("query", "key", "value"), config.attention.widths, strict=True)
    columns = {"output": inner, "attention_output": rows["query"]}.get(target, hidden)
    shapes = [(rank, columns), (rows.get(target, hidden), rank)]
    a, b = (torch.randn(shape, device=layer.inter_w.device).mul_(shape[1] ** -0.5).requires_grad_() for shape in shapes)
    return Adapter(target, a, b, 0.75, dropout)


def results_of(layer, x, *args, run=None, seed=1, **kwargs):
    """The output and the gradients of all that wants one, under the dropout of `seed`."""
    torch.manual_seed(seed)
    output = (layer if run is None else run)(x, *args, **kwargs)
    return [output, *gradients_of(output, layer, x)]


def gradients_of(output, layer, x, **arguments):
    d_output = torch.arange(output.numel(), device=output.device).float().sin().view(output.shape).to(output.dtype)
    inputs = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    return torch.autograd.grad(output, inputs, d_output, **arguments)


def _on_host(tensors):
    """Comparing there takes no turns on a GPU that other tests share."""
    return [tensor.detach().cpu() for tensor in tensors]


def assert_identical(ours, expected):
    torch.testing.assert_close(_on_host(ours), _on_host(expected), rtol=0, atol=0)


def assert_same_to_rounding(ours, expected, dtype):
    """Relative to the norm, within a few of the steps of `dtype`, or of the error of fp32's long sums."""
    for index, (a, b) in enumerate(zip(_on_host(ours), _on_host(expected), strict=True)):
        assert (a.double() - b.double()).norm() <= max(3 * torch.finfo(dtype).eps, 1e-5) * b.double().norm(), index


def offsets(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def next_key(device):
    """The key that the next call on `device` will draw."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return draw_key(device).item()


def beside_reference(layer, x, attention_mask=None, run=None, **arguments):
    """For the output and every gradient: its name, that of `run` (the layer unless given), PyTorch's, and float64's."""
    handle = layer._handle
    named = {"x": x, **dict(zip(handle.names, layer._weights(), strict=True)), "attention_mask": attention_mask}
    named["relative_embeddings"] = arguments.get("relative_embeddings")
    adapters = arguments.get("adapters", ())
    named |= {f"{side}{i}": getattr(adapter, side) for i, adapter in enumerate(adapters) for side in "ab"}
    wanted = [name for name, tensor in named.items() if tensor is not None and tensor.requires_grad]
    d_output = torch.randn(x.shape).to(x)
    key = next_key(x.device) if layer.training and (handle.has_dropout or any(a.dropout for a in adapters)) else None
    rates = {name: getattr(handle, name) for name in ("attention_output_dropout", "activation_dropout")}

    def results(output, tensors):
        return [output, *torch.autograd.grad(output, [tensors[name] for name in wanted], d_output.to(output.dtype))]

    def in_pytorch(convert):
        copies = {
            name: convert(t.detach()) if t is not None and t.is_floating_point() else t for name, t in named.items()
        }
        for name in wanted:
            copies[name].requires_grad_()
        weights, mask = [copies[name] for name in handle.names], copies["attention_mask"]
        own = {"adapters": [a._replace(a=copies[f"a{i}"], b=copies[f"b{i}"]) for i, a in enumerate(adapters)]}
        own["relative_embeddings"] = copies["relative_embeddings"]
        return results(
            reference(handle.config, weights, copies["x"], mask, key=key, **rates, **arguments | own), copies
        )

    ours = results((layer if run is None else run)(x, attention_mask, **arguments), named)
    return zip(["output", *wanted], ours, in_pytorch(torch.clone), in_pytorch(torch.Tensor.double), strict=True)


def assert_matches_reference(layer, x, attention_mask=None, run=None, **arguments):
    """The output and every gradient are as accurate as PyTorch's."""
    for name, *compared in beside_reference(layer, x, attention_mask, run, **arguments):
        assert_as_accurate_as_torch(*compared, OUTPUT_FACTOR if name == "output" else GRADIENT_FACTOR, name)
