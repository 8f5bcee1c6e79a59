"""The layer in plain PyTorch, and the comparison of ours with it."""

import itertools

import torch
import torch.nn.functional as F

import engine
from engine.ops.dropout import draw_key
from tests.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR, assert_as_accurate_as_torch
from tests.layer import dropout_masks

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "squared_relu": lambda x: F.relu(x) ** 2,
    "star_relu": lambda x: 0.8944 * F.relu(x) ** 2 - 0.4472,
    "smelu": lambda x: torch.where(x > 2, x, F.relu(x + 2) ** 2 / 8),
    "glu": lambda x: torch.sigmoid(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "geglu": lambda x: F.gelu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def make_layer(device="cpu", hidden_size=128, heads=2, dropout=0.0, **fields):
    """With random biases and norms, since zeros and ones hide faults, and weights that make attention matter."""
    fields = {"attn_dropout_ratio": dropout, "hidden_dropout_ratio": dropout, **fields}
    layer = engine.create_layer({"hidden_size": hidden_size, "heads": heads, **fields}).to(device)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if parameter.dim() == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            else:
                parameter.uniform_(-0.4, 0.4).add_(name in ("attn_nw", "norm_w"))
    return layer


def random_input(layer, *leading):
    return torch.randn(*leading, layer.config.hidden_size).to(layer.attn_qkvw).requires_grad_()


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


def _attend(config, qkv, bias, causal, factors):
    """One sequence. A row whose keys are all masked gives zeros."""
    length = len(qkv)
    q, k, v = qkv.view(length, 3, config.heads, config.hidden_size // config.heads).permute(1, 2, 0, 3)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones(length, length, device=qkv.device).triu(1).bool(), -torch.inf)
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    probabilities = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    if factors is not None:
        probabilities = probabilities * factors.to(qkv)
    return (probabilities @ v).transpose(0, 1).reshape(length, config.hidden_size)


def reference(config, weights, x, attention_mask=None, causal=False, cu_seqlens=None, max_seqlen=None, key=None):
    """In the type of `x`. `key` is the dropout key as an int, or None for no dropout."""
    qkv_w, qkv_b, out_w, out_b, attn_nw, attn_nb, inter_w, inter_b, output_w, output_b, norm_w, norm_b = weights
    rows = x.reshape(-1, config.hidden_size)
    starts = [i * x.shape[1] for i in range(len(x) + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    bias = attention_mask
    if bias is not None:
        bias = (bias != 0)[:, None, None] if bias.dim() == 2 else bias
        bias = (bias.log() if bias.dtype == torch.bool else bias).to(x.dtype).expand(len(x), -1, -1, -1)

    def attend(h):
        qkv, pieces = F.linear(h, qkv_w, qkv_b), []
        for i, (start, end) in enumerate(itertools.pairwise(starts)):
            factors = None
            if key is not None and config.attn_dropout_ratio:
                factors = dropout_masks.attention_factors(
                    key, config.attn_dropout_ratio, start, end - start, config.heads
                )
            pieces.append(_attend(config, qkv[start:end], None if bias is None else bias[i], causal, factors))
        return F.linear(torch.cat(pieces) if pieces else qkv[:, : config.hidden_size], out_w, out_b)

    def feed(h):
        return F.linear(ACTIVATIONS[config.activation](F.linear(h, inter_w, inter_b)), output_w, output_b)

    def drop(h, site):
        if key is None:
            return h
        return h * dropout_masks.hidden_factors(key, site, config.hidden_dropout_ratio, *h.shape).to(h)

    def norm(h, weight, shift):
        return F.layer_norm(h, weight.shape, weight, shift, config.layer_norm_eps)

    if config.pre_layer_norm:
        h = rows + drop(attend(norm(rows, norm_w, norm_b)), dropout_masks.ATTENTION_OUTPUT)
        return (h + drop(feed(norm(h, attn_nw, attn_nb)), dropout_masks.OUTPUT)).view(x.shape)
    h = norm(rows + drop(attend(rows), dropout_masks.ATTENTION_OUTPUT), attn_nw, attn_nb)
    return norm(h + drop(feed(h), dropout_masks.OUTPUT), norm_w, norm_b).view(x.shape)


def next_key(device):
    """The key that the next call on `device` will draw."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return draw_key(device).item()


def beside_reference(layer, x, attention_mask=None, run=None, **arguments):
    """For the output and every gradient: its name, that of `run` (the layer unless given), PyTorch's, and float64's."""
    named = {"x": x, **dict(layer.named_parameters()), "attention_mask": attention_mask}
    wanted = [name for name, tensor in named.items() if tensor is not None and tensor.requires_grad]
    d_output = torch.randn(x.shape).to(x)
    key = next_key(x.device) if layer.training and layer._handle.has_dropout else None

    def results(output, tensors):
        return [output, *torch.autograd.grad(output, [tensors[name] for name in wanted], d_output.to(output.dtype))]

    def in_pytorch(dtype):
        copies = {**named, **{name: named[name].detach().to(dtype) for name in list(named)[:-1] + wanted}}
        for name in wanted:
            copies[name].requires_grad_()
        x, *weights, mask = copies.values()
        return results(reference(layer.config, weights, x, mask, key=key, **arguments), copies)

    ours = results((layer if run is None else run)(x, attention_mask, **arguments), named)
    return zip(["output", *wanted], ours, in_pytorch(x.dtype), in_pytorch(torch.float64), strict=True)


def assert_matches_reference(layer, x, attention_mask=None, run=None, **arguments):
    """The output and every gradient are as accurate as PyTorch's."""
    for name, *compared in beside_reference(layer, x, attention_mask, run, **arguments):
        assert_as_accurate_as_torch(*compared, OUTPUT_FACTOR if name == "output" else GRADIENT_FACTOR, name)
