"""`bert-engine mine`, beside a plain search with sentence-transformers."""

import json
import os
from pathlib import Path

import pytest
import torch

from bert_engine.cli import main
from bert_engine.tasks.embed import searching
from tests.tasks.search.toys import cross_encoder, sentence_transformer, write_corpus
from tests.tasks.toys import paired, refusal, write


def mine(model, data, *keys):
    output = data.with_name("mined.jsonl")
    assert main(["mine", str(model), str(data), "--output", str(output), "engine.device=cpu", *keys]) == 0
    return [json.loads(line) for line in output.read_text().splitlines()]


@pytest.mark.parametrize(("margin", "ranks"), [(0.05, (1, 100)), (0, (3, 9)), (None, (1, 100))])
def test_negatives_are_the_nearest_within_the_ranks_and_beyond_the_margin(
    embedder, tmp_path, capsys, monkeypatch, margin, ranks
):
    monkeypatch.setattr(searching, "_PIECE_TEXTS", 7)
    rows, model = paired(40), sentence_transformer(embedder)
    queries, documents = ([row[key] for row in rows] for key in ("anchor", "positive"))
    scores, expected, left_out = model.similarity(model.encode_query(queries), model.encode_document(documents)), [], 0
    for own, row in enumerate(scores):
        others = [one for one in row.argsort(descending=True)[ranks[0] - 1 : ranks[1]].tolist() if one != own]
        far = [one for one in others if margin is None or row[one] < row[own] - margin * abs(row[own] - row.mean())]
        expected.append(
            {"query": queries[own], "positive": documents[own], "negatives": [documents[n] for n in far[:5]]}
        )
        left_out += len(others) - len(far)
    keys = [f"task.margin={json.dumps(margin)}", f"task.min_rank={ranks[0]}", f"task.max_rank={ranks[1]}"]
    assert mine(embedder, write(tmp_path / "a.csv", rows), *keys * (margin != 0.05)) == expected
    assert margin is None or f"or above it: {left_out:,}\n" in capsys.readouterr().err


def test_no_positive_no_copy_of_one_and_not_the_query_itself_is_a_negative(embedder, tmp_path):
    pairs = [("ba da", "fa ga"), ("BA  da", "ka la"), ("ma", "Fa  ga."), ("na", "ba da"), ("pa", "ra"), ("pe", "RA")]
    file = write(tmp_path / "a.csv", [{"query": query, "answer": answer} for query, answer in pairs + pairs[:1]])
    rows = mine(embedder, file, "task.margin=null")
    assert [(row["query"], row["positive"]) for row in rows] == pairs
    assert [text.lower() for row in rows[:2] for text in row["negatives"]] == ["ra", "ra"]


def test_a_corpus_is_mined_with_a_teachers_logits_and_trains_as_it_is(embedder, reranker, new_run, tmp_path):
    queries, _ = write_corpus(tmp_path / "corpus")
    rows = mine(embedder, tmp_path / "corpus", f"task.teacher={reranker}", "task.negatives=2", "task.max_rank=30")
    assert len(rows) == 47 and {row["query"] for row in rows} == set(list(queries.values())[:40])
    assert {len(row["negatives"]) for row in rows} >= {0, 2}
    pairs = [(row["query"], text) for row in rows for text in (row["positive"], *row["negatives"])]
    logits = cross_encoder(reranker).predict(pairs, activation_fn=torch.nn.Identity())
    assert [score for row in rows for score in row["scores"]] == pytest.approx(logits, abs=1e-5)
    for task in ("embed", "rerank"):
        assert new_run(task, rows, task).finish().values("loss")


def test_it_writes_over_no_input_and_refuses_what_has_no_effect(embedder, reranker, tmp_path, capsys):
    write_corpus(folder := tmp_path / "corpus")
    before, output = (folder / "corpus.jsonl").read_bytes(), ("--output", tmp_path / "out.jsonl")
    assert "corpus.jsonl" in refusal(capsys, "mine", embedder, folder, "--output", folder / "corpus.jsonl")
    assert (folder / "corpus.jsonl").read_bytes() == before
    assert "task.scale" in refusal(capsys, "mine", embedder, folder, *output, "task.scale=3")
    assert "at least 12" in refusal(capsys, "mine", embedder, folder, *output, "task.min_rank=8", "task.max_rank=9")
    assert "task.teacher" in refusal(capsys, "mine", embedder, folder, *output, f"task.teacher={embedder}")
    assert "needs an embedder" in refusal(capsys, "mine", reranker, folder, *output)


@pytest.mark.parametrize(("column", "cells"), [("label", [0, 1, 2]), ("score", [1, 5, 3]), ("score", [0.5, 1, 0])])
def test_grades_and_classes_are_not_taken_for_matches(embedder, tmp_path, capsys, column, cells):
    rows = [{"sentence1": "ba", "sentence2": f"be {at}", column: cell} for at, cell in enumerate(cells)]
    arguments = (write(tmp_path / "a.csv", rows), "--output", tmp_path / "b.jsonl")
    assert "do not tell the pairs that match" in refusal(capsys, "mine", embedder, *arguments)


def test_an_output_may_begin_with_the_home_folder(embedder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, output = write(tmp_path / "a.jsonl", paired(9)), tmp_path / "mined.jsonl"
    from_home = os.path.relpath(output, Path.home().resolve())
    assert main(["mine", str(embedder), str(file), f"--output=~/{from_home}", "engine.device=cpu"]) == 0
    assert output.is_file()
