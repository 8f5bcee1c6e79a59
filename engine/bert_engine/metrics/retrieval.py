"""How well each anchor finds its positive among all the positives and negatives of a file."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bert_engine.data.examples.examples import Ragged

_SCORES_AT_ONCE = 1 << 24


def ranks(embeddings: Tensor, texts: Ragged) -> Tensor:
    """From 1, by cosine, for each example. `texts` has a number for each embedding, equal for equal texts.

    A text competes once. It does not compete with the positive of an anchor that it is, or is paired with elsewhere.
    A tie counts against the positive, or else a model that gives every text one vector would be perfect.
    """
    anchors = texts.offsets[:-1]
    others = np.delete(np.arange(len(texts.values)), anchors)
    documents, firsts = np.unique(texts.values[others], return_index=True)
    asked, answers = texts.values[anchors], np.searchsorted(documents, texts.values[anchors + 1])
    _, query_of, sizes = np.unique(asked, return_inverse=True, return_counts=True)
    answers_of = Ragged.cut(answers[np.argsort(query_of, kind="stable")], sizes)

    unit = F.normalize(embeddings.nan_to_num(), dim=1)
    candidates, found, block = unit[others[firsts]], [], max(1, _SCORES_AT_ONCE // len(documents))
    for start in range(0, len(anchors), block):
        rows = slice(start, start + block)
        scores = unit[anchors[rows]] @ candidates.T
        ahead = scores >= scores[np.arange(len(scores)), answers[rows]][:, None]
        paired = answers_of.take(query_of[rows])
        ahead[paired.owners, paired.values] = False
        itself = np.flatnonzero(np.isin(asked[rows], documents))
        ahead[itself, np.searchsorted(documents, asked[rows][itself])] = False
        found.append(1 + ahead.sum(1))
    return torch.cat(found)


def score_retrieval(embeddings: Tensor, texts: Ragged) -> dict[str, float]:
    found = ranks(embeddings, texts).double()
    means = {"recall_at_1": found == 1, "recall_at_10": found <= 10, "mrr": 1 / found}
    return {name: values.double().mean().item() for name, values in means.items()}
