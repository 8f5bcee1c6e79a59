"""How well each query of a file finds its positives among the documents of the file's other rows."""

import numpy as np
import torch
from torch import Tensor

from bert_engine.data.examples.examples import Ragged, runs
from bert_engine.data.examples.sampling import shuffled
from bert_engine.metrics.nearest import SCORES_AT_ONCE, similarities

POOL_ROWS = 5000  # A larger file is ranked in pools, so that the time grows with its rows and not with their square.


def score_retrieval(embeddings: Tensor, texts: Ragged, relevant: np.ndarray, kind: str = "cosine") -> dict[str, float]:
    """`texts` has a row for each example, with a number for its query and for each document, equal for equal texts.

    `embeddings` and `relevant` have one entry for each of those numbers. The recalls are means over the positives,
    and `mrr` is a mean over the queries, each by its first hit.
    """
    asked, found, lengths = [], [], texts.lengths
    for rows in pools(texts):
        own, pool = runs(texts.offsets[rows], lengths[rows]), texts.take(rows)
        asked.append(pool.values[pool.offsets[pool.owners[relevant[own]]]])
        found.append(ranks(embeddings[own], pool, relevant[own], kind).cpu().numpy())
    rank, (_, query) = np.concatenate(found), np.unique(np.concatenate(asked), return_inverse=True)
    first = np.full(query.max() + 1, np.inf)
    np.minimum.at(first, query, rank)
    means = {"recall_at_1": rank == 1, "recall_at_10": rank <= 10, "mrr": 1 / first}
    return {name: float(values.mean()) for name, values in means.items()}


def pools(texts: Ragged) -> list[np.ndarray]:
    """Returns the rows of each pool. The queries are dealt out at random, each with all its rows."""
    queries, query_of = np.unique(texts.values[texts.offsets[:-1]], return_inverse=True)
    count = min(-(-len(texts) // POOL_ROWS), len(queries))
    pool_of = shuffled(len(queries), 0, 0)[query_of] % count
    return np.split(np.argsort(pool_of, kind="stable"), np.cumsum(np.bincount(pool_of))[:-1])


def ranks(embeddings: Tensor, texts: Ragged, relevant: np.ndarray, kind: str = "cosine") -> Tensor:
    """Returns the rank of each relevant document, from 1.

    A text competes once. It does not compete with the positive of a query that it is, or is relevant to as well.
    A tie counts against the positive, or else a model that gives every text one vector would be perfect.
    """
    others = np.delete(np.arange(len(texts.values)), texts.offsets[:-1])
    documents, firsts = np.unique(texts.values[others], return_index=True)
    anchors = texts.offsets[texts.owners[relevant]]
    asked, answers = texts.values[anchors], np.searchsorted(documents, texts.values[relevant])
    _, query_of, sizes = np.unique(asked, return_inverse=True, return_counts=True)
    answers_of = Ragged.cut(answers[np.argsort(query_of, kind="stable")], sizes)

    embeddings, found = embeddings.nan_to_num(), [embeddings.new_zeros(0, dtype=torch.long)]
    candidates, block = embeddings[others[firsts]], max(1, SCORES_AT_ONCE["cpu"] // len(documents))
    for start in range(0, len(anchors), block):
        rows = slice(start, start + block)
        scores = similarities(embeddings[anchors[rows]], candidates, kind)
        ahead = scores >= scores[np.arange(len(scores)), answers[rows]][:, None]
        paired = answers_of.take(query_of[rows])
        ahead[paired.owners, paired.values] = False
        itself = np.flatnonzero(np.isin(asked[rows], documents))
        ahead[itself, np.searchsorted(documents, asked[rows][itself])] = False
        found.append(1 + ahead.sum(1))
    return torch.cat(found)
