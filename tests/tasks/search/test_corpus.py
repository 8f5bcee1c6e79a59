"""Scoring on a corpus, beside sentence-transformers' search and trec_eval."""

import json
import re

import pytest
import torch

from bert_engine.cli import main
from bert_engine.data.files import find_source
from bert_engine.data.search.corpus import JudgedCorpus
from bert_engine.data.search.runs import read_run
from bert_engine.metrics import nearest
from bert_engine.tasks.embed import searching
from tests.tasks.search.toys import cross_encoder, sentence_transformer, trec_eval, with_negatives, write_corpus
from tests.tasks.toys import evaluate, refusal, write
from tests.training.forks import Forks


@pytest.fixture
def corpus(tmp_path):
    return tmp_path / "corpus", *write_corpus(tmp_path / "corpus")


def their_search(embedder, queries, documents):
    model = sentence_transformer(embedder)
    scores = model.similarity(model.encode_query([*queries.values()]), model.encode_document([*documents.values()]))
    names = list(documents)
    return {
        query: {names[number]: score for score, number in zip(*(one.tolist() for one in row.topk(100)), strict=True)}
        for query, row in zip(queries, scores, strict=True)
    }


def without_loss(scores):
    return pytest.approx({name: value for name, value in scores.items() if name != "loss"}, abs=1e-6)


def test_an_embedder_is_scored_on_the_test_split_and_writes_its_run(embedder, corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(nearest, "_DOCUMENTS_AT_ONCE", 30)
    monkeypatch.setattr(searching, "_PIECE_TEXTS", 7)
    (folder, queries, documents), file = corpus, tmp_path / "run.txt"
    ours = evaluate(capsys, embedder, folder, f"task.run_file={file}")
    assert trec_eval(folder / "qrels/test.tsv", their_search(embedder, queries, documents)) == without_loss(ours)
    assert trec_eval(folder / "qrels/test.tsv", run := read_run(file)) == without_loss(ours)
    assert list(map(len, run.values())) == [100] * 12 and run["q48"].keys() <= documents.keys()
    before = (qrels := folder / "qrels/test.tsv").read_bytes()
    assert "is no run" in refusal(capsys, "evaluate", embedder, folder, f"task.run_file={qrels}")
    assert qrels.read_bytes() == before


def test_a_reranker_reorders_the_best_100_of_an_embedder_or_of_a_run(embedder, reranker, corpus, tmp_path, capsys):
    (folder, queries, documents), model = corpus, cross_encoder(reranker, activation_fn=torch.nn.Identity())
    expected = {}
    for query, found in their_search(embedder, dict(list(queries.items())[48:]), documents).items():
        scores = model.predict([(queries[query], documents[name]) for name in found], batch_size=100)
        expected[query] = dict(zip(found, scores.tolist(), strict=True))
    evaluate(capsys, embedder, folder, f"task.run_file={tmp_path / 'first.txt'}")
    for first in (embedder, tmp_path / "first.txt"):
        ours = evaluate(capsys, reranker, folder, f"task.first_stage={first}")
        assert trec_eval(folder / "qrels/test.tsv", expected) == without_loss(ours)
    same = (f"task.{key}={tmp_path / 'first.txt'}" for key in ("first_stage", "run_file"))
    assert "is the file of task.first_stage" in refusal(capsys, "evaluate", reranker, folder, *same)
    assert "task.first_stage=" in refusal(capsys, "evaluate", reranker, folder, "task.name=rerank")
    assert "must be an embedder" in refusal(capsys, "evaluate", reranker, folder, f"task.first_stage={reranker}")


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_a_run_validates_on_the_dev_split_and_keeps_its_best(new_run, embedder, reranker, corpus, capsys, task):
    folder, first = corpus[0], {"task.first_stage": embedder} if task == "rerank" else {}
    data = {"data.valid": folder} if first else {"data.train": folder}
    run = new_run(task, with_negatives(30), model=reranker if first else embedder, **data, **first).finish()
    assert first or "47 to train on" in capsys.readouterr().out
    ours = evaluate(capsys, run.model, folder / "qrels/dev.tsv", *(f"{key}={value}" for key, value in first.items()))
    assert ours["ndcg_at_10"] == pytest.approx(max(run.values("valid_ndcg_at_10")))
    run.finish(**{"train.epochs": 2})  # which takes the corpus from the cache


def test_queries_that_are_trained_on_are_not_validated_on(new_run, embedder, corpus, capsys):
    folder, queries, _ = corpus
    rows = [{"query": queries[f"q{number}"].upper(), "positive": f"ba {'be ' * number}"} for number in range(48)]
    assert "all queries of" in new_run("embed", rows, "all", embedder, **{"data.valid": folder}).refusal(capsys)
    run = new_run("embed", rows[:45], model=embedder, **{"data.valid": folder}).finish()
    assert "5 of its queries are also in data.train, so the score is that of the other 3" in capsys.readouterr().out
    lines = (folder / "qrels/dev.tsv").read_text().splitlines(keepends=True)
    (folder / "qrels/dev.tsv").write_text("".join(line for line in lines if line[:3] in ("que", "q45", "q46", "q47")))
    ours = evaluate(capsys, run.model, folder / "qrels/dev.tsv")
    assert ours["ndcg_at_10"] == pytest.approx(max(run.values("valid_ndcg_at_10")))


def test_queries_that_a_first_stage_lacks_are_counted(reranker, corpus, tmp_path, capsys):
    (run := tmp_path / "run.txt").write_text("q48 Q0 048 1 2.5 bm25\n")
    assert main(["evaluate", str(reranker), str(corpus[0]), f"task.first_stage={run}"]) == 0
    assert "lacks 11 of the 12 queries" in capsys.readouterr().err


def small(folder, qrels, name="qrels/test.tsv", corpus=None):
    (folder / "qrels").mkdir(parents=True, exist_ok=True)
    write(folder / "corpus.jsonl", corpus or [{"_id": "007", "text": "ba"}, {"_id": 7, "title": "da", "text": "fa"}])
    write(
        folder / "queries.jsonl", [{"_id": 1, "text": "ba"}, {"_id": "01", "text": "da"}, {"_id": 7, "text": "da fa"}]
    )
    (folder / name).write_text(qrels)
    said = []
    found = JudgedCorpus(find_source(folder, "FILE", "test").parts[0], said.append)
    return found.judgements, list(found.documents()), "\n".join(said)


@pytest.mark.parametrize(
    ("name", "qrels"),
    [
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\t007\t2\n01\t7\t0\n"),
        ("qrels/test.tsv", "\ufeff1\t007\t2\r\n01\t7\t0\r\n\r\n"),
        ("qrels/test.csv", ",score,doc_id,query_id,round\n0,2.0,007,1,a\n1,0,7,01,a\n"),
        ("qrels.txt", "1 0 007 2\n01 Q0  7 0\n"),
        ("test.qrels", "1\t0\t007\t2\n01\t0\t7\t0\n"),
    ],
)
def test_ids_are_text_in_every_form_of_qrels(tmp_path, name, qrels):
    assert small(tmp_path, qrels, name)[:2] == ({"1": {"007": 2}, "01": {"7": 0}}, [("007", "ba"), ("7", "da fa")])


def test_what_is_missing_is_counted_and_scored_as_trec_eval_does(embedder, tmp_path, capsys):
    *_, said = small(tmp_path, "1 0 007 1\n1 0 gone 1\n01 0 7 0\nnobody 0 7 1\n")
    assert all(part in said for part in ("left out 1 judged queries", "1 more have no judgement", "lacks 1 judged"))
    assert evaluate(capsys, embedder, tmp_path)["recall_at_100"] == 0.25


def test_a_document_with_the_querys_id_can_be_passed_over(bert, tmp_path, capsys):
    small(tmp_path, "7 0 007 1\n")
    for ignores, mrr in ((False, 0.5), (True, 1)):
        keys = "task.name=embed", f"task.ignore_identical_ids={ignores}"
        assert evaluate(capsys, bert, tmp_path, *keys)["mrr_at_10"] == mrr


@pytest.mark.parametrize(
    ("qrels", "corpus", "message"),
    [
        ("1\t007\t1\n1\t7\n", None, "test.tsv, line 2: a judgement must be"),
        ("1\t007\t0.5\n", None, "test.tsv, line 1: a judgement must be"),
        ("1\t007\t1\n1\t007\t0\n", None, "test.tsv, line 2: an earlier line"),
        ("q1\t007\t1\n", None, "has none of its queries"),
        ("1\td7\t1\n", None, "has none of its documents"),
        ("1\t7\t1\n", [{"_id": 7, "text": "a"}, {"_id": "7", "text": "b"}], "corpus.jsonl, line 2: another text"),
        ("1\t7\t1\n", [{"_id": 7, "text": "a"}, {"_id": 8}], "corpus.jsonl, line 2"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, qrels, corpus, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        small(tmp_path, qrels, corpus=corpus)


def test_a_test_split_is_never_trained_on_unasked(tmp_path):
    small(tmp_path, "1\t7\t1\n")
    with pytest.raises(ValueError, match="qrels of one train split"):
        find_source(tmp_path, "data.train")


def test_ms_marcos_files_need_no_header(tmp_path):
    (tmp_path / "collection.tsv").write_text('0\t"Quoted" text\n1\tMore\n')
    (tmp_path / "queries.dev.tsv").write_text("5\tWhat\n")
    (tmp_path / "qrels.dev.tsv").write_text("5\t0\t1\t1\n")
    found = JudgedCorpus(find_source(tmp_path, "FILE", "test").parts[0], print)
    assert (found.queries, dict(found.documents())) == ({"5": "What"}, {"0": '"Quoted" text', "1": "More"})


def test_each_matryoshka_size_is_scored_as_a_model_cut_to_it(embedder, corpus, capsys):
    cut = evaluate(capsys, embedder, corpus[0], "task.truncate_dim=3")
    assert main(["evaluate", str(embedder), str(corpus[0]), "task.matryoshka=3", "engine.device=cpu"]) == 0
    size, whole = capsys.readouterr().out.splitlines()
    assert size.startswith(f"The first 3 dimensions: ndcg_at_10 {cut['ndcg_at_10']:.4f}") and json.loads(whole) != cut


def test_what_is_for_tables_is_refused_on_a_corpus(embedder, new_run, corpus, tmp_path, capsys):
    (corpus[0] / "corpus.npy").write_bytes(b"\x93NUMPY")
    assert "has no effect" in refusal(capsys, "evaluate", embedder, corpus[0], "data.text_column=title")
    assert "has no effect" in new_run("embed").refusal(capsys, **{"data.train": corpus[0], "data.pair_column": "title"})
    assert "corpus.jsonl with" in refusal(capsys, "predict", embedder, corpus[0], "--output", tmp_path / "out.npy")
    assert evaluate(capsys, embedder, write(embedder.parent / "qrels.jsonl", with_negatives(4)))["mrr"]


@pytest.mark.slow
def test_two_processes_validate_on_a_corpus_as_one_does(new_run, embedder, reranker, corpus, tmp_path):
    def runs(name):
        keys = {"data.valid": corpus[0], "engine.optimizer.lr": 0}
        rows = with_negatives(30)
        reranking = new_run("rerank", rows, f"rerank-{name}", reranker, **keys, **{"task.first_stage": embedder})
        return new_run("embed", rows, f"embed-{name}", embedder, **keys), reranking

    with Forks.in_turn([run.arguments() for run in runs("two")], log := tmp_path / "log", 2) as processes:
        assert processes.wait() == 0, log.read_text()
    for run, alone in zip(runs("two"), runs("one"), strict=True):
        assert run.values("valid_loss") == pytest.approx(alone.finish().values("valid_loss"), rel=1e-5)
