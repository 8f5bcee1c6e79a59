"""The attention op alone under windows and rotary positions, at the lengths where tiles, runs and relays end."""

import itertools

import pytest
import torch

from bert_engine.native import extension
from tests.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR, assert_as_accurate_as_torch
from tests.layer.dropout_masks import attention_factors
from tests.layer.in_pytorch import rotated
from tests.layer.reference import offsets

HEADS, KEY = 2, 7


def with_rotation(qkv, theta):
    """One sequence's [length, 3, heads, head_size]."""
    if not theta:
        return qkv
    size = qkv.shape[-1]
    frequencies = 1 / theta ** (torch.arange(0, size, 2) / size)
    return torch.cat(
        [rotated(qkv[:, :2].movedim(0, 2), torch.arange(len(qkv)), frequencies).movedim(2, 0), qkv[:, 2:]], 1
    )


def attended(qkv, start, window, rate):
    q, k, v = qkv.permute(1, 2, 0, 3)
    places = torch.arange(len(qkv), device=qkv.device)
    hidden = (places[:, None] - places).abs() > (len(qkv) if window is None else window)
    probabilities = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1)
    if rate:
        probabilities = probabilities * attention_factors(KEY, rate, start, len(qkv), HEADS).to(qkv)
    return (probabilities @ v).transpose(0, 1).flatten(1)


def assert_accurate(device, lengths, window, theta=0, head_size=64, rate=0.0):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    qkv = torch.randn(sum(lengths), 3, HEADS, head_size).to(device, dtype)
    d_output = torch.randn(len(qkv), HEADS * head_size).to(qkv)
    starts = [0, *itertools.accumulate(lengths)]

    def in_pytorch(qkv):
        pieces = [with_rotation(piece, theta) for piece in qkv.requires_grad_().split(lengths)]
        output = torch.cat([attended(*piece, window, rate) for piece in zip(pieces, starts, strict=False)])
        d_qkv = torch.autograd.grad(output, qkv, d_output.to(qkv))[0].flatten(1)
        return output, d_qkv, d_qkv.sum(0)

    dense = len(set(lengths)) == 1
    given = torch.cat([with_rotation(piece.double(), theta) for piece in qkv.split(lengths)]).to(dtype)
    given = given.view(len(lengths) if dense else 1, -1, 3 * HEADS * head_size)
    cu_seqlens = None if dense else offsets(lengths, device)
    attention = extension().Attention(HEADS, rate, torch.tensor([KEY], device=device), cu_seqlens, window, theta)
    output, log_sum_exp = attention.forward(given)
    d_qkv, d_bias = attention.backward(d_output, given, output, log_sum_exp, True)
    compared = zip(
        [output, d_qkv.flatten(0, 1), d_bias.to(dtype)], in_pytorch(qkv.clone()), in_pytorch(qkv.double()), strict=True
    )
    for name, results in zip(["output", "d_qkv", "d_bias"], compared, strict=True):
        assert_as_accurate_as_torch(*results, OUTPUT_FACTOR if name == "output" else GRADIENT_FACTOR, name)


@pytest.mark.parametrize("window", [1, 63, 64, 65, 200, 600, 5000])
@pytest.mark.parametrize("lengths", [[577, 577], [5, 0, 1100, 64, 129, 513]], ids=["dense", "ragged"])
def test_windows(device, lengths, window):
    assert_accurate(device, lengths, window)


@pytest.mark.parametrize("head_size", [32, 128])
def test_a_window_draws_the_dropout_of_full_attention(device, head_size):
    assert_accurate(device, [70, 600], 64, head_size=head_size, rate=0.1)


@pytest.mark.parametrize("window", [None, 64])
@pytest.mark.parametrize("head_size", [16, 24, 32, 64, 128])
def test_gradients_are_rotated_back(device, head_size, window):
    assert_accurate(device, [3, 650, 129], window, theta=10000, head_size=head_size)
