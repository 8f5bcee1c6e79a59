"""The ids of many texts in two arrays, so that no token is a Python object."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np


class PackedIds(NamedTuple):
    ids: np.ndarray  # uint32, of all texts end to end
    counts: np.ndarray  # int64, one for each text


Encode = Callable[[Sequence[str]], PackedIds]


def pack_ids(each: Iterable[list[int]]) -> PackedIds:
    ids, counts = array("I"), []
    for own in each:
        ids.fromlist(own)
        counts.append(len(own))
    return PackedIds(np.asarray(ids), np.array(counts, np.int64))


def replace_rows(packed: PackedIds, rows: np.ndarray, new: PackedIds) -> PackedIds:
    """Returns `packed` with the ids of `new` for the texts at `rows`, which are in ascending order."""
    if len(rows) == len(packed.counts):
        return new
    replaced = np.zeros(len(packed.counts), bool)
    replaced[rows] = True
    counts = packed.counts.copy()
    counts[rows] = new.counts
    is_new = replaced.repeat(counts)
    ids = np.empty(len(is_new), np.uint32)
    ids[is_new], ids[~is_new] = new.ids, packed.ids[~replaced.repeat(packed.counts)]
    return PackedIds(ids, counts)
