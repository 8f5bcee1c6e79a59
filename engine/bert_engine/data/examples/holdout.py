"""Which examples are held out for validation. That does not depend on the run's seed."""

import hashlib

import numpy as np

from bert_engine.data.examples.examples import Ragged
from bert_engine.data.examples.sampling import shuffled

_HELD_SHARE, _MOST_HELD = 0.05, 5000
_FEWEST_HELD, _LARGEST_SHARE = 50, 0.2  # A small file gives a larger share, so that its score says something.
_SEED = 0  # so that runs with different seeds are scored on the same sample
_ROOM = 0.25  # of all examples: how far whole groups may take the sample beyond its share


def copy_keys(ids: Ragged, lengths: np.ndarray, unknown: int | None) -> Ragged:
    """Returns for the first tokens of each row a key that only the same tokens share.

    A row of mostly `unknown` tokens gets none, since texts that are no copies may look alike then.
    """
    starts, stops, data = ids.offsets[:-1], ids.offsets[:-1] + lengths, np.ascontiguousarray(ids.values).data
    places = np.flatnonzero(ids.values == unknown) if unknown is not None else np.zeros(0, np.int64)
    known = 2 * (np.searchsorted(places, stops) - np.searchsorted(places, starts)) < np.maximum(lengths - 2, 1)
    runs = zip(starts[known].tolist(), stops[known].tolist(), strict=True)
    digests = b"".join(hashlib.blake2b(data[start:stop], digest_size=8).digest() for start, stop in runs)
    return Ragged.cut(np.frombuffer(digests, "<i8"), known.astype(np.int64))


def connect(keys: Ragged) -> np.ndarray:
    """Returns a group for each example, counted in their order. Examples that share any key are in one group."""
    order = np.argsort(keys.values, kind="stable")
    owners, same = keys.owners[order], np.flatnonzero(np.diff(keys.values[order]) == 0)
    parents = list(range(len(keys)))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = row = parents[parents[row]]
        return row

    for pair in zip(owners[same].tolist(), owners[same + 1].tolist(), strict=True):
        first, second = sorted(map(root, pair))
        parents[second] = first
    return np.unique([root(row) for row in range(len(keys))], return_inverse=True)[1]


def hold_out(
    classes: Ragged, groups: np.ndarray | None = None, share: float | None = None, texts: np.ndarray | None = None
) -> np.ndarray:
    """Returns whether each example is held out, given its distinct classes and its group from `connect`.

    Each class gives its share in whole groups, and at least one group, but keeps an example to train on. Rare classes
    choose first. A group takes its turn by its first example's number in `texts`, which no tokenizer has a part in. So
    where a tokenizer joins two groups, the others keep their turns.
    """
    count = len(classes)
    groups = np.arange(count) if groups is None else groups
    if share is None:
        fewest = _FEWEST_HELD * count / (groups.max() + 1)  # Copies tell no more than one of them does.
        share = float(np.clip(_HELD_SHARE * count, min(fewest, _LARGEST_SHARE * count), _MOST_HELD)) / count
    without = np.flatnonzero(classes.lengths == 0)  # These form a class of their own.
    of_member = np.concatenate([classes.values, np.full(len(without), classes.values.max(initial=0) + 1)])
    sizes, group_sizes = np.bincount(of_member), np.bincount(groups)
    members = groups[np.concatenate([classes.owners, without])]
    # A cell is the examples of one class in one group.
    cells, in_cell = np.unique(members * len(sizes) + of_member, return_counts=True)
    group_of, class_of = np.divmod(cells, len(sizes))
    by_group = Ragged.cut(np.arange(len(cells)), np.bincount(group_of))
    texts = np.arange(count) if texts is None else texts
    turns = shuffled(int(texts.max()) + 1, _SEED, 0)[texts[np.unique(groups, return_index=True)[1]]]
    order = np.lexsort((turns[group_of], class_of))
    by_class = Ragged.cut(order, np.bincount(class_of, minlength=len(sizes)))
    held, left, taken = np.zeros(len(group_sizes), bool), sizes.copy(), 0

    def take(group: int) -> None:
        nonlocal taken
        own, size = by_group[group], group_sizes[group]
        has_room = size == 1 or taken + size <= (share + _ROOM) * count or (not taken and 2 * size <= count)
        if not held[group] and has_room and (left[class_of[own]] > in_cell[own]).all():
            held[group], taken = True, taken + size
            left[class_of[own]] -= in_cell[own]

    for one in np.argsort(sizes, kind="stable"):
        keeps, own = max(1, sizes[one] - max(1, round(share * sizes[one]))), by_class[one]
        for cell in own:
            if left[one] <= keeps:
                break
            if 2 * (left[one] - keeps) > in_cell[cell]:  # It comes nearer to its share with this group than without.
                take(int(group_of[cell]))
        for cell in own[np.argsort(group_sizes[group_of[own]], kind="stable")] if left[one] == sizes[one] else ():
            take(int(group_of[cell]))
            if left[one] < sizes[one]:
                break
    return held[groups]


def assign_folds(classes: Ragged, groups: np.ndarray, folds: int) -> np.ndarray:
    """Returns each example's fold, from 0. Groups stay whole, and are spread evenly by their rarest class."""
    sizes = np.bincount(classes.values)
    rank = np.argsort(np.argsort(sizes, kind="stable"))  # of each class, the rarest first
    group_sizes = np.bincount(groups)
    rarest = np.full(len(group_sizes), len(sizes))
    np.minimum.at(rarest, groups[classes.owners], rank[classes.values])
    order = np.lexsort((shuffled(len(group_sizes), _SEED, 0), -group_sizes, rarest))
    chosen, totals, of_class, current = np.zeros(len(order), int), [0] * folds, [0] * folds, -1
    for group, one, size in zip(order.tolist(), rarest[order].tolist(), group_sizes[order].tolist(), strict=True):
        if one != current:
            of_class, current = [0] * folds, one
        chosen[group] = fold = min(zip(of_class, totals, range(folds), strict=True))[2]
        of_class[fold] += size
        totals[fold] += size
    return chosen[groups]
