"""The metrics of a search, beside trec_eval's and a plain search."""

import random

import numpy as np
import pytest
import torch

from bert_engine.data.examples.examples import Ragged, runs
from bert_engine.metrics import nearest, retrieval
from bert_engine.metrics.ranking import score_run
from tests.tasks.search.toys import trec_eval


@pytest.mark.parametrize("seed", range(10))
def test_runs_with_ties_and_grades_score_as_in_trec_eval(seed):
    draw, names = random.Random(seed), [*map(str, range(150)), "007", "é", "Z"]
    qrels = {str(query): {name: draw.randint(-1, 3) for name in draw.sample(names, 1 + query)} for query in range(40)}
    run = {
        query: {name: draw.randint(0, 9) / 4 for name in draw.sample(names, draw.randint(1, 140))} for query in qrels
    }
    assert score_run(run | {"unjudged": {"1": 1.0}}, qrels) == pytest.approx(trec_eval(qrels, run), abs=1e-12)


@pytest.mark.parametrize("kind", ["cosine", "dot", "euclidean", "manhattan"])
def test_a_corpus_in_pieces_gives_the_nearest_of_the_whole(monkeypatch, kind):
    from sentence_transformers import SimilarityFunction

    monkeypatch.setattr(nearest, "_DOCUMENTS_AT_ONCE", 16)
    monkeypatch.setitem(nearest.SCORES_AT_ONCE, "cpu", 50)
    queries, documents = torch.randn(9, 5), torch.randn(100, 5)
    expected = SimilarityFunction.to_similarity_fn(kind)(queries, documents).topk(20)
    search = nearest.Nearest(queries, 20, kind)
    for piece in documents.split([1, 40, 7, 52]):
        search.add(piece)
    torch.testing.assert_close(search.result(), tuple(expected))


def second_of_each(texts):
    return runs(0, texts.lengths) == 1


def test_ranks_equal_a_plain_search_and_a_query_counts_once_by_its_first_hit(monkeypatch):
    monkeypatch.setitem(nearest.SCORES_AT_ONCE, "cpu", 200)
    draw = random.Random(0)
    rows = [draw.sample(range(40), draw.randint(2, 4)) for _ in range(50)]
    vectors, texts = torch.randn(40, 4), Ragged.of(rows, np.int64)
    unit, expected, first_hits = torch.nn.functional.normalize(vectors, dim=1), [], {}
    for anchor, positive, *_ in rows:
        positives, documents = {row[1] for row in rows if row[0] == anchor}, {one for row in rows for one in row[1:]}
        ranked = sorted(documents - {anchor}, key=lambda text: -unit[anchor] @ unit[text])
        expected.append(1 + len(set(ranked[: ranked.index(positive)]) - positives))
        first_hits[anchor] = 1 + min(map(ranked.index, positives))
    assert retrieval.ranks(vectors[texts.values], texts, second_of_each(texts)).tolist() == expected
    mrr = retrieval.score_retrieval(vectors[texts.values], texts, second_of_each(texts))["mrr"]
    assert mrr == pytest.approx(np.mean([1 / rank for rank in first_hits.values()]))


@pytest.mark.parametrize(("pool", "mrr"), [(5000, 1 / 12), (4, 1 / 4)])
def test_a_model_with_one_vector_for_all_comes_last_in_its_pool(monkeypatch, pool, mrr):
    monkeypatch.setattr(retrieval, "POOL_ROWS", pool)
    texts = Ragged.cut(np.arange(24), 2)
    scores = retrieval.score_retrieval(torch.ones(24, 4), texts, second_of_each(texts))
    assert (scores["recall_at_1"], scores["mrr"]) == pytest.approx((0, mrr))
