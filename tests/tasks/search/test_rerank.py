"""Training a reranker, and scoring it on rows."""

import json

import pytest
import torch

from tests.tasks.search.toys import cross_encoder, judged_pairs, scored_pairs, trec_eval, with_negatives
from tests.tasks.toys import WORDS, evaluate, labelled, predict, refusal, write


def about_sport(count, seed=0):
    """A text on sport is relevant, whatever the query."""
    rows = labelled(3 * count, seed)
    return [
        {"query": row["query"], "positive": rows[at]["text"], "negatives": [rows[count + at]["text"]]}
        for at, row in enumerate(with_negatives(count, seed))
    ]


@pytest.mark.parametrize("loss", ["listwise", "bce"])
def test_a_new_head_learns_to_rank_and_ranks_in_cross_encoder(new_run, tmp_path, capsys, loss):
    run = new_run("rerank", about_sport(120), **{"task.loss": loss, "train.epochs": 8}).finish()
    rows, model = about_sport(20, seed=1), cross_encoder(run.model)
    firsts = [model.rank(row["query"], [*row["negatives"], row["positive"]])[0]["corpus_id"] for row in rows]
    ours = evaluate(capsys, run.model, write(tmp_path / "test.jsonl", rows))
    assert 0.9 < ours["mrr_at_10"] == pytest.approx(0.5 + sum(firsts) / 40)
    assert len(json.loads((run.model / "config.json").read_text())["id2label"]) == 1


def test_the_head_of_a_source_is_kept_and_trained_scores_stay_in_their_units(new_run, reranker):
    rows = scored_pairs(30, lowest=-1.8)  # around the source's own numbers
    run = new_run("rerank", rows, model=reranker, **{"engine.optimizer.lr": 0}).finish()
    pairs = [(row["sentence1"], row["sentence2"]) for row in rows]
    logits = cross_encoder(reranker).predict(pairs, activation_fn=torch.nn.Identity())
    assert cross_encoder(run.model).predict(pairs) == pytest.approx(logits, abs=1e-5)
    assert [one["score"] for one in predict(run.model, run.settings["data.train"])] == pytest.approx(logits, abs=1e-5)


def test_each_query_is_ranked_once_among_its_own_documents(reranker, tmp_path, capsys):
    rows, qrels, run = judged_pairs(15), {}, {}
    rows = [row | {"label": row["label"] * 3 + at % 2} for at, row in enumerate(rows)]
    scores = cross_encoder(reranker).predict([(row["query"], row["passage"]) for row in rows]).tolist()
    for row, score in zip(rows, scores, strict=True):
        qrels.setdefault(row["query"], {})[row["passage"]] = row["label"]
        run.setdefault(row["query"], {})[row["passage"]] = score
    file = write(tmp_path / "a.csv", sorted(rows + rows[:5], key=lambda row: row["passage"]))
    ours, expected = evaluate(capsys, reranker, file, "task.name=rerank"), trec_eval(qrels, run)
    assert {name: ours[name] for name in expected} == pytest.approx(expected)


def test_a_query_that_any_order_would_rank_right_is_not_scored(reranker, tmp_path, capsys):
    matches = [{"query": query, "passage": text, "label": 1} for query in ("ba", "bo") for text in ("be", "bi")]
    alone, beside = (
        evaluate(capsys, reranker, write(tmp_path / "a.csv", judged_pairs(15) + more), "task.name=rerank")
        for more in ([], matches)
    )
    assert beside["ndcg_at_10"] == pytest.approx(alone["ndcg_at_10"]) and alone["ndcg_at_10"] < 1
    file = write(tmp_path / "b.csv", matches)
    assert "any order of them is right" in refusal(capsys, "evaluate", reranker, file, "task.name=rerank")


def test_labelled_pairs_form_the_lists_that_rows_with_negatives_do(reranker, tmp_path, capsys):
    pairs = sorted(judged_pairs(15), key=lambda row: row["passage"])
    files = write(tmp_path / "a.jsonl", pairs), write(tmp_path / "b.jsonl", with_negatives(15))
    ours, expected = (evaluate(capsys, reranker, file, "task.name=rerank", "task.loss=listwise") for file in files)
    assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_a_teacher_in_a_run_gives_the_scores_that_a_file_could(new_run, reranker, task):
    rows, model = with_negatives(20), cross_encoder(reranker, activation_fn=torch.nn.Identity())
    lists = ([(row["query"], text) for text in (row["positive"], *row["negatives"])] for row in rows)
    scored = [row | {"scores": model.predict(pairs).tolist()} for row, pairs in zip(rows, lists, strict=True)]
    taught, given = new_run(task, rows, "taught", **{"task.teacher": reranker}), new_run(task, scored, "given")
    assert taught.finish().values("loss") == pytest.approx(given.finish().values("loss"), rel=1e-4)


@pytest.mark.parametrize("settings", [{}, {"model.lora.rank": 2}])
def test_scores_in_any_units_are_learned_and_given_in_them(new_run, bert, device, settings):
    rows, source = labelled(120), bert
    settings = settings | {"train.epochs": 8, "engine.device": device.type}
    for name, low, high in (("new head", 100.5, 900.5), ("kept head", 1.5, 4.5)):
        scored = [
            {"query": WORDS[at % 40], "passage": row["text"], "score": high if row["label"] == "art" else low}
            for at, row in enumerate(rows)
        ]
        source = new_run("rerank", scored, name, source, **settings).finish().model
        found = cross_encoder(source).predict([(row["query"], row["passage"]) for row in scored])
        assert abs(found - [row["score"] for row in scored]).mean() < 0.25 * (high - low)
