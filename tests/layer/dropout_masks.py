"""The masks that the kernels draw, computed apart from them in numpy, as factors of 0 or 1 / (1 - rate)."""

import numpy as np
import torch

BITS = 12
ATTENTION, ATTENTION_OUTPUT, OUTPUT, EMBEDDING, ACTIVATION, FIRST_ADAPTER = range(6)
LOW = np.uint64(0xFFFFFFFF)


def philox(counter, key=0x85A308D3_243F6A88, rounds=7):
    x, y, z, w = (part.astype(np.uint64) for part in np.broadcast_arrays(*map(np.asarray, counter)))
    k0, k1 = key & 0xFFFFFFFF, key >> 32
    for _ in range(rounds):
        a, b = x * np.uint64(0xD2511F53), z * np.uint64(0xCD9E8D57)
        x, y, z, w = (b >> 32) ^ y ^ np.uint64(k0), b & LOW, (a >> 32) ^ w ^ np.uint64(k1), a & LOW
        k0, k1 = (k0 + 0x9E3779B9) & 0xFFFFFFFF, (k1 + 0xBB67AE85) & 0xFFFFFFFF
    return [x, y, z, w]


def _factors(key, site, rate, head, token, word, bit):
    """Each element spells a 12-bit number from one bit of twelve words, and is kept if that reaches the threshold."""
    threshold = min(max(round(rate * 2**BITS), 1), 2**BITS - 1) if rate else 0
    third, fourth = (key + head) % 2**32, (key >> 32) + 2 * site
    words = philox((word, token, third, fourth)) + philox((word, token, third, fourth + 1))
    bit = np.asarray(bit).astype(np.uint64)
    digits = [words[0] >> (bit + np.uint64(32 - back)) % np.uint64(32) for back in (4, 3, 2, 1)] + [
        w >> bit for w in words
    ]
    number = sum((digit & np.uint64(1)) << np.uint64(place) for place, digit in enumerate(digits))
    return torch.from_numpy((number >= threshold) / (1 - threshold / 2**BITS))


def hidden_factors(key, site, rate, tokens, hidden):
    token, column = np.ogrid[:tokens, :hidden]
    return _factors(key, site, rate, 0, token, column // 32, column % 32)


def attention_factors(key, rate, first_token, length, heads):
    """[heads, length, length], for the sequence that starts at `first_token`."""
    tiles = -(-length // 16)
    head, tile, word, bit = np.ogrid[:heads, :tiles, : 8 * tiles, :32]
    drawn = _factors(key, ATTENTION, rate, head, first_token + 16 * tile, word, bit)
    q, k = torch.arange(length)[:, None], torch.arange(length)
    word = k // 16 * 8 + (q & 6) + (k >> 2 & 1)
    bit = (k & 2) * 8 + (q & 1) * 8 + (k & 1) * 4 + (q & 8) // 4 + (k & 8) // 8
    return drawn[:, q // 16, word, bit]
