"""nDCG, MRR and recall of a run against graded judgements, as trec_eval defines them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bert_engine.data.search.corpus import Judgements
from bert_engine.data.search.runs import Run, in_order

DEPTH = 100  # the last rank that any of them looks at
_TOP = 10


def score_run(run: Run, judgements: Judgements) -> dict[str, float]:
    """Each is a mean over the judged queries. One with nothing found, or with nothing relevant, scores 0."""
    return score_rankings(
        ([grades.get(document, 0) for document in in_order(run.get(query, {}))], list(grades.values()))
        for query, grades in judgements.items()
    )


def score_rankings(queries: Iterable[tuple[Sequence[float], Sequence[float]]]) -> dict[str, float]:
    """Takes for each query the grades of what was found, in order, and the grades of all that was judged."""
    rows = []
    for found, judged in queries:
        ideal, relevant = _dcg(sorted(judged, reverse=True)), sum(grade > 0 for grade in judged)
        first = next((rank for rank, grade in enumerate(found[:_TOP], 1) if grade > 0), math.inf)
        rows.append((_dcg(found) / (ideal or 1), 1 / first, sum(one > 0 for one in found[:DEPTH]) / (relevant or 1)))
    return dict(zip(("ndcg_at_10", "mrr_at_10", "recall_at_100"), np.mean(rows, 0).tolist(), strict=True))


def run_loss(run: Run, judgements: Judgements, scale: float) -> float:
    """Returns the mean of minus the log of the share that relevant documents have of a softmax over those found.

    Where none of them was found, the last that was stands in for them.
    """
    losses = []
    for query, found in run.items():
        if found:
            logits = scale * np.fromiter(found.values(), float)
            relevant = logits[[judgements[query].get(document, 0) > 0 for document in found]]
            losses.append(
                np.logaddexp.reduce(logits) - np.logaddexp.reduce(relevant if len(relevant) else [min(logits)])
            )
    return float(np.mean(losses)) if losses else 0.0


def _dcg(grades: Sequence[float]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in enumerate(grades[:_TOP], 1) if grade > 0)
