"""The layer in plain PyTorch."""

import itertools

import torch
import torch.nn.functional as F

from tests.layer import dropout_masks, fp8_products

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


def rotated(heads, positions, frequencies):
    """`heads` is [..., length, head_size]. The angles are fp32's, as in transformers, whatever the type."""
    angles = (positions.cpu().float()[:, None] * frequencies.cpu()).double()
    cos, sin, (a, b) = angles.cos().to(heads), angles.sin().to(heads), heads.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def bucket_rows(config, distances):
    """The row of the relative table for each distance from a key to a query."""
    span = config.position_buckets or config.max_relative_positions
    if config.position_buckets:
        exact, size = span // 2, distances.abs()
        share = (size.clamp(min=exact) / exact).log() / torch.tensor((config.max_relative_positions - 1) / exact).log()
        distances = torch.where(size <= exact, size, (share * (exact - 1)).ceil().long() + exact) * distances.sign()
    return (distances + span).clamp(0, 2 * span - 1)


def _heads(config, qkv):
    """Q, K and V, each as [heads, length, head_size]."""
    parts = (part.unflatten(1, (-1, config.attention.head_size)) for part in qkv.split(config.attention.widths, 1))
    return [part.transpose(0, 1).repeat_interleave(config.heads // part.shape[1], 0) for part in parts]


def _attend(config, qkv, bias, causal, factors, positions, frequencies, qk_scales, table):
    """One sequence. A row whose keys are all masked gives zeros."""
    length, size = len(qkv), config.attention.head_size
    q, k, v = _heads(config, qkv)
    if qk_scales is not None:
        scales, eps = qk_scales.to(qkv).chunk(2), config.layer_norm_eps
        q, k = (F.rms_norm(heads, (size,), scale, eps) for heads, scale in zip((q, k), scales, strict=True))
    places = torch.arange(length, device=qkv.device)
    if config.rotary_theta:
        if frequencies is None:
            frequencies = 1 / (config.rotary_theta ** (torch.arange(0, size, 2).float() / size).double()).float()
        q, k = (rotated(heads, places if positions is None else positions, frequencies) for heads in (q, k))
    scores, ahead = q @ k.mT * size**-0.5, places - places[:, None]
    if table is not None:
        rows = bucket_rows(config, -ahead.cpu()).to(qkv.device).expand(config.heads, -1, -1)
        of_q, of_k, _ = _heads(config, table)
        scores = (q @ k.mT + (q @ of_k.mT).gather(2, rows) + (of_q @ k.mT).gather(1, rows)) * (3 * size) ** -0.5
    if bias is not None:
        scores = scores + bias
        if table is not None and bias.shape[1] == 1:  # A masked token's own query weighs all keys alike.
            scores = scores.masked_fill(bias.mT < -1e30, 0)
    if causal:
        scores = scores.masked_fill(ahead > 0, -torch.inf)
    if config.window is not None:
        scores = scores.masked_fill(ahead.abs() > config.window, -torch.inf)
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    probabilities = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    if factors is not None:
        probabilities = probabilities * factors.to(qkv)
    return (probabilities @ v).transpose(0, 1).reshape(length, config.heads * size)


def reference(
    config,
    weights,
    x,
    attention_mask=None,
    causal=False,
    cu_seqlens=None,
    max_seqlen=None,
    positions=None,
    frequencies=None,
    adapters=(),
    relative_embeddings=None,
    key=None,
    attention_output_dropout=None,
    activation_dropout=0.0,
):
    """It computes in the type of the weights, with a residual in that of `x`. A `key` of None is no dropout."""
    qkv_w, qkv_b, out_w, out_b, attn_nw, attn_nb, inter_w, inter_b, output_w, output_b, norm_w, norm_b = weights[:12]
    qk_scales = weights[12] if config.qk_norm else None
    rows, dtype = x.reshape(-1, config.hidden_size), qkv_w.dtype
    starts = [i * x.shape[1] for i in range(len(x) + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    positions = None if positions is None else positions.expand(x.shape[:-1]).flatten()
    bias = attention_mask
    if bias is not None:
        bias = (bias != 0)[:, None, None] if bias.dim() == 2 else bias
        bias = (bias.log() if bias.dtype == torch.bool else bias).to(dtype).expand(len(x), -1, -1, -1)

    def drop(h, site, rate):
        return h if key is None or not rate else h * dropout_masks.hidden_factors(key, site, rate, *h.shape).to(h)

    def linear(h, weight, bias, *targets, in_fp8=config.fp8):
        """`targets` name all of the weight's rows, and then each of their blocks."""
        output = (fp8_products.linear if in_fp8 else F.linear)(h.to(dtype), weight, bias)
        for index, (target, a, b, scale, rate) in enumerate(adapters):
            if target in targets:
                low = F.linear(drop(h.to(dtype), dropout_masks.FIRST_ADAPTER + index, rate), a.to(dtype))
                blocks = config.attention.widths if weight is qkv_w else [len(b)]
                first = sum(blocks[: max(targets.index(target) - 1, 0)])
                output = output + F.pad(F.linear(low, b.to(dtype)) * scale, (first, len(weight) - first - len(b)))
        return output

    def attend(h):
        qkv = linear(h, qkv_w, qkv_b, "qkv", "query", "key", "value")
        pieces, rate, table = [], config.attn_dropout_ratio, relative_embeddings
        if table is not None:
            table = drop(table, dropout_masks.EMBEDDING, config.hidden_dropout_ratio)
            table = linear(table, qkv_w, qkv_b, "qkv", "query", "key", in_fp8=False)
        for i, (start, end) in enumerate(itertools.pairwise(starts)):
            factors = None
            if key is not None and rate:
                factors = dropout_masks.attention_factors(key, rate, start, end - start, config.heads)
            own_bias, places = None if bias is None else bias[i], None if positions is None else positions[start:end]
            pieces.append(
                _attend(config, qkv[start:end], own_bias, causal, factors, places, frequencies, qk_scales, table)
            )
        attended = torch.cat(pieces) if pieces else qkv[:, : config.attention.widths[0]]
        projected = linear(attended, out_w, out_b, "attention_output")
        rate = config.hidden_dropout_ratio if attention_output_dropout is None else attention_output_dropout
        return drop(projected, dropout_masks.ATTENTION_OUTPUT, rate)

    def feed(h):
        activated = ACTIVATIONS[config.activation](linear(h, inter_w, inter_b, "intermediate", "gate", "up"))
        fed = linear(drop(activated, dropout_masks.ACTIVATION, activation_dropout), output_w, output_b, "output")
        return drop(fed, dropout_masks.OUTPUT, config.hidden_dropout_ratio)

    def norm(h, scale, shift):
        if scale is None:
            return h
        if config.norm == "rms":
            return F.rms_norm(h, scale.shape, scale.to(h), config.layer_norm_eps)
        return F.layer_norm(h, scale.shape, scale.to(h), None if shift is None else shift.to(h), config.layer_norm_eps)

    if config.pre_layer_norm:
        h = rows + attend(norm(rows, norm_w, norm_b))
        return (h + feed(norm(h, attn_nw, attn_nb))).view(x.shape)
    h = norm(rows + attend(rows), attn_nw, attn_nb)
    return norm(h + feed(h), norm_w, norm_b).view(x.shape)
