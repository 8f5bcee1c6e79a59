"""Writes the training and validation stores, so that no document is in both.

Documents are told apart by a digest of their tokens. Copies of one therefore stay together, and the split does not
depend on how the text was saved or cut into files.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bert_engine.data.store.spool import Spool
from bert_engine.data.store.tokens import write_store
from bert_engine.support.errors import UserError

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_TOKENS = 1 << 18
_CANDIDATES = 1 << 16

# For a block of records, how many tokens at the end of each document are validation text.
_Tails = Callable[[np.ndarray], np.ndarray]


def write_stores(train: Spool, valid: Spool | None, ends: Sequence[int], folder: Path) -> dict[str, int]:
    """`ends` has where each source of `train` ends, in documents. Returns how many were left out, by the reason."""
    tails = _copies_of(valid) if valid else _choose_holdout(train)
    kept, first, copies, blank = np.zeros(len(ends), dtype=np.int64), 0, 0, 0
    for records in train.records():
        lengths, held = records["length"], tails(records)
        kept += np.searchsorted(first + np.flatnonzero(lengths > held), ends)
        first += len(records)
        copies += int(np.count_nonzero(held)) if valid else 0
        blank += int(np.count_nonzero(lengths == 0))
    if not kept[-1]:
        raise UserError("all the text of data.train is also in data.valid; leave data.valid out to hold out a sample")
    origin = valid or train
    write_store(folder / "valid", train.vocab_size, origin.select(_spans(origin, tails, valid=True)))
    write_store(folder / "train", train.vocab_size, train.select(_spans(train, tails, valid=False)), kept[:-1].tolist())
    return {"left_out": copies, "without_tokens": blank}


def _copies_of(valid: Spool) -> _Tails:
    digests = np.unique(np.concatenate([records["digest"] for records in valid.records()]))
    return lambda records: records["length"] * _among(records["digest"], digests)


def _spans(spool: Spool, tails: _Tails, valid: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for records in spool.records():
        cut = records["length"] - tails(records)
        yield (cut, records["length"]) if valid else (np.zeros_like(cut), cut)


def _choose_holdout(text: Spool) -> _Tails:
    """Holds out whole documents in the order of their digests, or, where all are too long, the end of the longest."""
    digests, lengths, copies = _lowest_digests(text)
    weights = lengths * copies
    budget = max(1, min(int(HELD_OUT_SHARE * text.tokens), MAX_HELD_OUT_TOKENS))
    limit = min(max(budget, weights.min()), text.tokens // 2, 4 * MAX_HELD_OUT_TOKENS)
    eligible = np.where(weights <= limit, weights, 0)
    held = np.where((eligible > 0) & (np.cumsum(eligible) - eligible < budget), lengths, 0)
    missing = budget - int((held * copies).sum())
    if 4 * missing > 3 * budget:
        longest = np.argmax(lengths * (held == 0))
        held[longest] = min(max(1, missing // copies[longest]), lengths[longest] // 2)
    if not held.any():
        raise UserError(f"data.train has too little text to hold some out for validation: {text.tokens} tokens")
    digests, held = digests[held > 0], held[held > 0]

    def tails(records: np.ndarray) -> np.ndarray:
        return held[_nearest(records["digest"], digests)] * _among(records["digest"], digests)

    return tails


def _lowest_digests(text: Spool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the digests, lengths and numbers of copies of a bounded, uniform sample of the distinct documents."""
    digests, lengths, copies = np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, np.int64)
    for records in text.records():
        records = records[records["length"] > 0]
        both = np.concatenate([digests, records["digest"]])
        digests, first, group = np.unique(both, return_index=True, return_inverse=True)
        lengths = np.concatenate([lengths, records["length"]])[first]
        copies = np.bincount(group, np.concatenate([copies, np.ones(len(records))])).astype(np.int64)
        digests, lengths, copies = digests[:_CANDIDATES], lengths[:_CANDIDATES], copies[:_CANDIDATES]
    return digests, lengths, copies


def _nearest(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Does what `np.isin` does, without sorting `ordered` again for each block."""
    return ordered[_nearest(values, ordered)] == values
