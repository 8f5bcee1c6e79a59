"""How many examples each class has, and how much it weighs in the loss."""

from collections.abc import Sequence

import numpy as np

from bert_engine.data.files import name_some
from bert_engine.support.errors import UserError, printable

_ALL_SHOWN, _ENDS_SHOWN = 100, 20


def describe_counts(names: Sequence[str], counts: np.ndarray, style: str = ",") -> str:
    """Names each class with its count, or of very many the largest and the smallest."""
    shown = np.arange(len(names)) if len(names) <= _ALL_SHOWN else np.argsort(-counts, kind="stable")
    ends = [shown] if len(names) <= _ALL_SHOWN else [shown[:_ENDS_SHOWN], shown[-_ENDS_SHOWN:]]
    parts = (", ".join(f"{printable(names[one]):.60} {counts[one]:{style}}" for one in end) for end in ends)
    return f", ... {len(names) - 2 * _ENDS_SHOWN:,} more ..., ".join(parts)


def class_weights(
    given: str | Sequence[float],
    counts: np.ndarray,
    order: Sequence[str],
    names: Sequence[str],
    rows: int | None = None,
) -> np.ndarray:
    """Returns one for each of `names`. Numbers are `given` in `order`.

    Balanced weights are scikit-learn's. For labels of which each of `rows` rows may have several, they make a label's
    rows weigh as much as the others.
    """
    if isinstance(given, str):
        balanced = (
            counts.sum() / np.count_nonzero(counts) if rows is None else np.where(counts < rows, rows - counts, counts)
        )
        return np.where(counts > 0, balanced / np.where(counts > 0, counts, 1), 1).astype(np.float32)
    if len(given) != len(names):
        raise UserError(
            f"task.class_weights must have one number for each of the {len(names):,} classes ({name_some(order)}); "
            f"got {len(given):,}"
        )
    by_name = dict(zip(order, given, strict=True))
    return np.array([by_name[name] for name in names], np.float32)
