"""Checks a token store of format 1, which has no checksums."""

import numpy as np

_BLOCK = 1 << 18


def is_intact(ids: np.ndarray, offsets: np.ndarray, counts: np.ndarray) -> bool:
    """Returns whether its tokens agree with its counts, and each document ends in a sep where the offsets say."""
    found = np.zeros(len(counts), dtype=np.int64)
    for start in range(0, len(ids), _BLOCK):
        found += np.bincount(ids[start : start + _BLOCK], minlength=len(counts))[: len(counts)]
    cls, sep, documents = ids[0], ids[-1], len(offsets) - 1
    if cls == sep or not np.array_equal(found, counts) or offsets[0] != 0:
        return False
    return counts[cls] == counts[sep] == documents and all(
        (np.diff(ends) > 2).all() and ends[-1] <= len(ids) and (ids[ends[1:] - 1] == sep).all()
        for ends in (offsets[start : start + _BLOCK + 1] for start in range(0, documents, _BLOCK))
    )
