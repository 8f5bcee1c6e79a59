"""The statistics of the attention's dropout, on masks read out of the kernels themselves."""

import itertools

import pytest
import torch

from bert_engine.native import extension
from bert_engine.ops.dropout import draw_key, draw_keys
from tests.layer import dropout_masks

LENGTH = HEAD_SIZE = 64
HEADS, BATCH = 4, 128


def factors(device, rate, key):
    """[batch, heads, queries, keys]. With equal scores and V the identity, the output is the mask over the length."""
    qkv = torch.zeros(BATCH, LENGTH, 3, HEADS, HEAD_SIZE, device=device, dtype=torch.float16)
    window = None
    if qkv.is_cuda and not extension().uses_hopper(qkv.device):  # torch's kernels take no window in fp32, so ours run.
        qkv, window = qkv.float(), LENGTH
    qkv[:, :, 2] = torch.eye(LENGTH, device=device)[:, None]
    output, _ = extension().Attention(HEADS, rate, key, None, window, 0).forward(qkv.flatten(2))
    return output.view(BATCH, LENGTH, HEADS, LENGTH).transpose(1, 2).double() * LENGTH


def assert_uncorrelated(a, b):
    correlation = torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1]
    assert abs(correlation) < 5 / a.numel() ** 0.5


@pytest.mark.parametrize("rate", [0.003, 0.1, 0.15, 0.333, 0.9])
def test_keeps_the_asked_rate_and_scales_by_the_real_one(device, rate):
    mask = factors(device, rate, draw_key(device))
    assert (mask == 0).double().mean().item() == pytest.approx(rate, abs=0.001)
    real_rate = round(rate * 4096) / 4096
    assert mask[mask != 0].unique().tolist() == [pytest.approx(1 / (1 - real_rate), rel=2**-11)]


def test_independent_across_heads_sequences_and_neighbours(device):
    mask = factors(device, 0.1, draw_key(device))
    for dim, distance in [(0, 1), (1, 1), *itertools.product((2, 3), (1, 2, 4, 8, 16, 32))]:
        count = mask.shape[dim] - distance
        assert_uncorrelated(mask.narrow(dim, 0, count), mask.narrow(dim, distance, count))


def test_independent_across_layers_steps_and_devices(device):
    """Each call draws a key of its own, and the Engine seeds each device apart."""
    keys = [draw_key(device), draw_key(device)]
    torch.manual_seed(1)
    keys.append(draw_key(device))
    for a, b in itertools.combinations([factors(device, 0.1, key) for key in keys], 2):
        assert_uncorrelated(a, b)


def test_the_reference_philox_gives_the_published_known_answer():
    """Philox4x32-10 of a zero counter and key, from Random123's test vectors."""
    words = dropout_masks.philox((0, 0, 0, 0), key=0, rounds=10)
    assert [int(word) for word in words] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.gpu
@pytest.mark.parametrize("lowest", [0, 12345])
def test_the_key_is_the_one_that_torch_would_draw(lowest):
    def two_draws(draw):
        torch.manual_seed(2**40 + 5)
        torch.rand(1000, device="cuda")
        return [draw().item(), draw().item(), torch.rand(1, device="cuda").item()]

    ours = two_draws(lambda: draw_key(torch.device("cuda", 0), lowest))
    assert ours == two_draws(lambda: torch.randint(lowest, lowest + 2**62, (1,), device="cuda"))


def test_keys_drawn_together_are_those_drawn_one_by_one(device):
    def drawn(draw):
        torch.manual_seed(3)
        return [key.item() for key in draw(torch.empty(0, device=device).device)], torch.rand(1, device=device).item()

    assert drawn(lambda on: draw_keys(on, 5)) == drawn(lambda on: [draw_key(on) for _ in range(5)])
