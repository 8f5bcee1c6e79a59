"""Scores embeddings of rows: by how well each query finds its positives, and by how its labels follow the cosines."""

import numpy as np
from torch import Tensor

from bert_engine.data.examples.examples import Examples, runs
from bert_engine.data.examples.sampling import Order
from bert_engine.data.search.rows import Signal
from bert_engine.metrics.nearest import paired_similarities
from bert_engine.metrics.numbers import score_numbers
from bert_engine.metrics.retrieval import score_retrieval
from bert_engine.tasks.embed.objective import Objective, on_device
from bert_engine.tasks.search.base import grades_of

HAS_LABELS = (Signal.BINARY, Signal.LABELLED)
_PAIRS_AT_ONCE = 1 << 14


def mean_loss(objective: Objective, examples: Examples, outputs: Tensor, batch_size: int) -> float:
    """It is that of batches as large as the run's."""
    texts, targets, total = examples["texts"], examples.without("ids", "types"), outputs.new_zeros(())
    order, lengths = Order(examples.count, batch_size, seed=0), texts.lengths
    for rows in map(order.rows, range(order.steps_per_epoch)):
        sequences = runs(texts.offsets[rows], lengths[rows])
        total += len(rows) * objective(outputs[sequences], on_device(targets.take(rows), outputs.device))
    return total.item() / examples.count


def score_vectors(examples: Examples, vectors: Tensor, signal: Signal, similarity: str) -> dict[str, float]:
    texts, metrics = examples["texts"], {}
    documents = runs(texts.offsets[:-1] + 1, texts.lengths - 1)
    relevant = np.zeros(len(texts.values), bool)
    if "labels" in examples:
        relevant[documents] = grades_of(examples, signal) > 0
    else:
        relevant[texts.offsets[:-1] + 1] = True
    if signal in HAS_LABELS:
        queries = texts.offsets[texts.owners[documents]]
        blocks = (slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(queries), _PAIRS_AT_ONCE))
        found = [paired_similarities(vectors[queries[one]], vectors[documents[one]], similarity) for one in blocks]
        metrics = score_numbers(examples["labels"].values, np.concatenate([one.cpu().numpy() for one in found])).metrics
        metrics = {name: metrics[name] for name in ("spearman", "pearson")}
    if signal != Signal.LABELLED and relevant.any():
        metrics |= score_retrieval(vectors, texts, relevant, similarity)
    return metrics
