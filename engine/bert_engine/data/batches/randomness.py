"""Random numbers that are a function of a key and a counter, so that any row can be drawn without the ones before."""

import math

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 6


def draw(key: np.ndarray, counter: np.ndarray | int) -> np.ndarray:
    """64 random bits for each pair, by SplitMix64. A result may serve as the key of further draws."""
    bits = key + np.array(counter, dtype=np.uint64, ndmin=1) * _GOLDEN + _GOLDEN
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def seed_key(seed: int) -> np.ndarray:
    return draw(np.array([seed % 2**64], dtype=np.uint64), 0)


def below(bits: np.ndarray, limit: np.ndarray | int) -> np.ndarray:
    """Integers from 0 up to `limit`, exclusive."""
    return (bits % np.asarray(limit, dtype=np.uint64)).astype(np.int64)


def uniform(bits: np.ndarray) -> np.ndarray:
    """Floats from 0 up to 1, exclusive."""
    return (bits >> np.uint64(11)) * 2.0**-53


def permute(index: np.ndarray, size: int, key: np.ndarray) -> np.ndarray:
    """Where the shuffle of `range(size)` that each key stands for sends each index.

    A Feistel network shuffles the smallest square that holds `size`; what lands outside goes through it again.
    """
    side = math.isqrt(size - 1) + 1
    round_keys = draw(key[None, :], np.arange(_FEISTEL_ROUNDS)[:, None])
    result, pending = index.copy(), np.arange(len(index))
    while len(pending):
        high, low = np.divmod(result[pending], side)
        for round_key in round_keys[:, pending]:
            high, low = low, (high + below(draw(round_key, low), side)) % side
        result[pending] = high * side + low
        pending = pending[result[pending] >= size]
    return result
