"""Each form of search data gives the rows that it means, or an error with its line and a remedy that works."""

import json
import math
import re

import pytest

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.reading import Reader
from bert_engine.data.files import File
from bert_engine.data.search.columns import find_columns
from bert_engine.data.search.rows import Signal, TableRows
from tests.tasks.search.toys import judged_pairs, scored_pairs, with_negatives
from tests.tasks.toys import paired, read, refusal, task_of, write

Q, A, B, C = "the query", "first text", "second text", "third text"


def rows_of(path, content, **keys):
    path.write_text(content) if isinstance(content, str) else write(path, content)
    said, data = [], ReadingConfig(**keys)
    table = TableRows(find_columns(File(path), data, None, True, True), Reader(data, said.append))
    known = [[[value for value in one if not math.isnan(value)] for one in row[2:4]] for row in table]
    found = [(row.query, list(row.documents), *numbers) for row, numbers in zip(table, known, strict=True)]
    return table.signal, found, "\n".join(said)


def passage(text):
    return {"docid": "7", **dict(zip(("title", "text"), text.split(), strict=True))}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("row", "signal", "expected"),
    [
        ({"sent0": Q, "sent1": A, "hard_neg": B}, Signal.POSITIVES, [([A, B], [1, 0], [])]),
        ({"anchor": Q, "positive": A, "negative_1": "", "negative_2": C}, Signal.POSITIVES, [([A, C], [1, 0], [])]),
        ({"query": Q, "pos": [A, B], "neg": [C]}, Signal.POSITIVES, [([A, C], [1, 0], []), ([B, C], [1, 0], [])]),
        (
            {"query": Q, "positive_passages": [passage(A)], "negative_passages": [passage(B), passage(C)]},
            Signal.POSITIVES,
            [([A, B, C], [1, 0, 0], [])],
        ),
        (
            {"query": Q, "pos": [A, B], "neg": [C], "pos_scores": [9, 8], "neg_scores": [-1.5]},
            Signal.TAUGHT,
            [([A, C], [1, 0], [9, -1.5]), ([B, C], [1, 0], [8, -1.5])],
        ),
        ({"query": Q, "positive": A, "negatives": [], "scores": [3]}, Signal.TAUGHT, [([A], [1], [3])]),
        ({"query": Q, "positive": A, "negative": B, "label": [3, 1]}, Signal.TAUGHT, [([A, B], [1, 0], [3, 1])]),
        ({"query": Q, "positive": A, "negative": B, "score": 2.5}, Signal.MARGINS, [([A, B], [1, 0], [0, -2.5])]),
        ({"question1": Q, "question2": A, "is_duplicate": False}, Signal.LABELLED, [([A], [0], [])]),
        ({"query": Q, "text": A, "label": "not relevant"}, Signal.LABELLED, [([A], [0], [])]),
        ({"sentence1": Q, "sentence2": A, "score": 3.8}, Signal.LABELLED, [([A], [3.8], [])]),
        ({"query": Q, "docs": [A, B], "labels": [0, 1]}, Signal.LABELLED, [([A, B], [0, 1], [])]),
        ({"query": Q, "docs": [A, B], "scores": [0.5, 4]}, Signal.SCORED, [([A, B], [], [0.5, 4])]),
        ({"query": Q, "passage": A, "label": 1, "score": 7}, Signal.BOTH, [([A], [1], [7])]),
    ],
)
def test_each_form_gives_its_rows(tmp_path, suffix, row, signal, expected):
    assert rows_of(tmp_path / f"a{suffix}", [row])[:2] == (signal, [(Q, *one) for one in expected])


def test_triples_need_no_header(tmp_path):
    assert rows_of(tmp_path / "a.tsv", f"{Q}\t{A}\t{B}\n" * 2, header=False)[1][0] == (Q, [A, B], [1, 0], [])


def test_negatives_that_come_late_are_used_and_another_column_is_named(tmp_path):
    rows = [{"query": Q, "positive": A, "remark": B}] * 150 + [{"query": Q, "positive": A, "negatives": [C]}]
    _, found, said = rows_of(tmp_path / "a.jsonl", rows)
    assert found[-1][1] == [A, C] and "not using 'remark'" in said


def test_the_names_of_a_data_sets_classes_tell_which_is_the_match(tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"sentence1": [Q, Q], "sentence2": [A, B], "label": [0, 1]})
    table.cast_column("label", datasets.ClassLabel(names=["entailment", "not_entailment"])).to_parquet(
        file := tmp_path / "a.parquet"
    )
    data = ReadingConfig()
    rows = TableRows(find_columns(File(file), data, None, True, True), Reader(data, print))
    assert [row.labels for row in rows] == [(1,), (0,)]


GOOD = {"query": Q, "positive": A, "negatives": [B, C], "scores": [3, 2, 1]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([GOOD, GOOD | {"scores": [3, 2]}], "line 2: 'scores' must have a number for each of its 3 texts; got 2"),
        ([GOOD | {"scores": [3, 2]}], "line 1: 'scores' must have a number for each"),
        ([GOOD, GOOD | {"scores": None}], "line 2: this row has positives, and those before it"),
        ([GOOD, GOOD | {"scores": [3, "high", 1]}], "line 2: the column 'scores' must have numbers"),
        ([GOOD, GOOD | {"scores": [3, math.nan, 1]}], "line 2: the column 'scores' must have numbers"),
        ([{"query": Q, "pos": [A], "neg": [B], "pos_scores": [1], "neg_scores": []}], "line 1: 'neg_scores' must"),
        ([{"query": Q, "answer": A, "label": 1}, {"query": Q, "answer": B}], "line 2: 'label' must have a number"),
        ([{"query": Q, "positive": [{"docid": "7"}]}], "line 1: a passage must be a text"),
        ([{"query": [Q, Q], "positive": A}], "line 1: the query must be one text"),
        ([{"query": 12, "positive": 7, "negative": 9}], "ids in place of texts"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, rows, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        rows_of(tmp_path / "a.jsonl", rows)


SCORED_PASSAGES = {"query": Q, "pos": [passage(A) | {"score": 4}], "neg": [passage(B) | {"score": 1}]}


def renamed(rows, old, new):
    return [{new if key == old else key: value for key, value in row.items()} for row in rows]


@pytest.mark.parametrize(
    ("task", "rows", "loss", "remedies"),
    [
        ("embed", judged_pairs(9), "in_batch", ["task.loss=contrastive", "data.ignore_columns=[label]"]),
        ("embed", scored_pairs(9), "contrastive", ["task.loss=cosent"]),
        ("embed", with_negatives(9, scores=True), "in_batch", ["task.loss=kl", "data.ignore_columns=[scores]"]),
        ("embed", with_negatives(9), "kl", ["task.loss=in_batch"]),
        (
            "embed",
            renamed(judged_pairs(9), "label", "ok"),
            "auto",
            ["data.label_column=ok", "data.ignore_columns=[ok]"],
        ),
        ("embed", [row | {"score": 2} for row in judged_pairs(9)], "auto", ["data.ignore_columns=[score]"]),
        ("embed", [row | {"label": n % 3} for n, row in enumerate(paired(9))], "auto", ["task.loss=cosent"]),
        ("embed", [SCORED_PASSAGES] * 2, "in_batch", ["task.loss=kl", "data.ignore_columns=[score]"]),
        (
            "embed",
            [{"query": Q, "positive": A, "negative": B, "label": n % 2} for n in range(4)],
            "auto",
            ["task.loss=margin_mse", "data.ignore_columns=[label]"],
        ),
        ("rerank", scored_pairs(9), "bce", ["task.loss=mse"]),
    ],
)
def test_a_column_that_would_go_unused_is_refused_with_remedies_that_work(bert, tmp_path, task, rows, loss, remedies):
    file = write(tmp_path / "a.jsonl", rows)
    with pytest.raises(ValueError, match=r"a\.jsonl") as error:
        read(task_of(task, bert, **{"task.loss": loss}), file)
    for key, value in (remedy.split("=") for remedy in remedies):
        assert key in str(error.value) and value in str(error.value)
        assert read(task_of(task, bert, **{"task.loss": loss, key: value.strip("[]")}), file).count == len(rows)


@pytest.mark.parametrize(
    ("document", "column", "cells", "asks"),
    [
        ("positive", "ok", [1, -1, 1], True),
        ("positive", "ok", ["yes", None, "no"], True),
        ("passage", "valid", [1, 0], True),
        ("sentence2", "y", ["same", "different"], True),
        ("sentence2", "y", [0.25, 0.5], True),
        ("passage", "stars", [1, 5, 3], True),
        ("passage", "esci_label", ["E", "S"], True),
        ("passage", "bm25_score", [17.5, 40.1], True),
        ("passage", "year", [1, 2019], False),
        ("passage", "source", ["web", "no", "book"], False),
        ("passage", "qid1", [0, 1], False),
        ("passage", "human_label", [1, 1.0], False),
        ("positive", "hops", [1, 2, 3], False),
        ("positive", "intent_label", ["card", "loan"], False),
    ],
)
def test_a_label_by_another_name_is_asked_about(tmp_path, document, column, cells, asks):
    rows = [{"query": Q, document: A, column: cell} for cell in cells]
    if asks:
        with pytest.raises(ValueError, match=f"data.label_column={column}"):
            rows_of(tmp_path / "a.jsonl", rows)
    signal, found, _ = rows_of(tmp_path / "a.jsonl", rows, ignore_columns=[column] * asks)
    assert (signal, len(found)) == (Signal.POSITIVES, len(cells))


@pytest.mark.parametrize("key", ["data.label_column=grde", "task.negative_columns=[grde]"])
@pytest.mark.parametrize("command", ["evaluate", "mine"])
def test_a_column_that_is_named_for_a_file_must_be_in_it(embedder, tmp_path, capsys, command, key):
    output = ["--output", tmp_path / "b.jsonl"] * (command == "mine")
    assert "no column 'grde'" in refusal(capsys, command, embedder, write(tmp_path / "a.csv", paired(9)), key, *output)


def test_a_limit_on_negatives_needs_some(new_run, capsys):
    arguments = new_run("embed", paired(20), **{"task.negatives": 3}).arguments()
    assert "task.negatives has no effect without negatives" in refusal(capsys, *arguments)


def test_a_reranker_needs_negatives_and_takes_as_many_as_it_is_told(bert, tmp_path):
    with pytest.raises(ValueError, match="`bert-engine mine` adds them"):
        read(task_of("rerank", bert), write(tmp_path / "a.jsonl", paired(9)))
    examples = read(task_of("rerank", bert, **{"task.negatives": 1}), tmp_path / "b.jsonl", json.dumps(GOOD))
    assert examples["scores"].values.tolist() == [3, 2]


@pytest.mark.parametrize(
    ("same", "message"),
    [({"anchor": "ba"}, "the same query"), ({"positive": "ba"}, "the same positive"), ({"label": 0}, "the label 0")],
)
def test_rows_that_every_model_would_score_alike_are_refused(embedder, tmp_path, capsys, same, message):
    file = write(tmp_path / "a.csv", [row | same for row in paired(9)])
    assert message in refusal(capsys, "evaluate", embedder, file)
