"""Training an embedder, beside sentence-transformers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bert_engine.cli import main
from bert_engine.losses import in_batch as losses
from tests.tasks.search.toys import judged_pairs, scored_pairs, sentence_transformer, with_recipe
from tests.tasks.toys import WORDS, evaluate, paired, predict, read, refusal, task_of, write

PROMPTS = {"query": "query: ", "document": "passage: "}
LAST = {"train.keep_best": False}


@pytest.mark.parametrize("prompt", ["", "query: "])
def test_the_same_text_twice_is_not_its_own_negative(bert, tmp_path, prompt):
    pairs = [("ba", "da"), ("be", "DA"), ("ba", "fa"), ("ga", "ba")]
    task = task_of("embed", bert, **{"task.query_prompt": prompt})
    texts = read(task, write(tmp_path / "a.csv", [{"query": one, "answer": other} for one, other in pairs]))["texts"]
    barred = losses.no_negatives(torch.tensor(texts.offsets[:-1]), torch.tensor(texts.values), slice(None))
    assert barred[:, ::2].all()
    assert (~barred[:, 1::2]).int().tolist() == [[1, 0, 0, 0], [0, 1, 1, 1], [0, 0, 1, 0], [1, 1, 1, 1]]


def test_negatives_are_found_in_columns_and_lists_and_a_half_pair_is_told(bert, tmp_path):
    content = "anchor,positive,negative_1,hard_negatives\nba,be,bi,\"['bo', 'da']\"\nde,di,,[]\nfa,,fe,\n"
    task = task_of("embed", bert)
    assert read(task, tmp_path / "a.csv", content)["lengths"].lengths.tolist() == [5, 2]
    assert any("a.csv, line 4: left out" in line for line in task.said)


def test_pairs_are_learned_and_a_plain_encoder_loads_in_sentence_transformers(new_run, tmp_path, capsys, bert):
    run = new_run("embed", paired(300, negatives=1), **{"train.epochs": 4, "task.matryoshka": "[16,8]"}).finish()
    assert "The first 8 dimensions" in capsys.readouterr().out
    rows = paired(60, seed=1)
    file, model = write(tmp_path / "test.csv", rows), sentence_transformer(run.model)
    scores = model.similarity(*(model.encode([row[key] for row in rows]) for key in ("anchor", "positive")))
    ranks = (scores >= scores.diagonal()[:, None]).sum(1).numpy()
    ours = evaluate(capsys, run.output, file)
    assert (ours["recall_at_1"], ours["mrr"]) == pytest.approx(((ranks == 1).mean(), (1 / ranks).mean()))
    assert ours["mrr"] > evaluate(capsys, bert, file, "task.name=embed")["mrr"] + 0.1


@pytest.mark.parametrize(
    ("pooling", "dense", "model"),
    [
        ({"pooling_mode": "cls"}, False, {"prompts": {"any": "query: "}, "default_prompt_name": "any"}),
        ({"include_prompt": False}, True, {"prompts": PROMPTS}),
        ({"pooling_mode": ("max", "weightedmean", "lasttoken", "mean_sqrt_len_tokens")}, False, {"prompts": PROMPTS}),
        (
            {"pooling_mode": ("cls", "max", "weightedmean", "mean_sqrt_len_tokens"), "include_prompt": False},
            True,
            {"prompts": PROMPTS},
        ),
    ],
)
def test_training_and_the_export_follow_the_sources_own_files(new_run, bert, tmp_path, pooling, dense, model):
    source, rows = with_recipe(bert, tmp_path / "source", pooling, dense, **model), paired(12)
    rows[0]["positive"] = " ".join(WORDS)
    queries, documents = ([row[key] for row in rows] for key in ("anchor", "positive"))
    valid = write(tmp_path / "valid.jsonl", paired(6, seed=1))
    run = new_run("embed", rows, model=source, **{"data.valid": valid, "train.epochs": 2, **LAST}).finish()

    before, after, roles = sentence_transformer(source), sentence_transformer(run.model), "query" in model["prompts"]
    names = ("query", "document") if roles else (None, None)
    vectors = [before.encode(texts, prompt_name=name) for texts, name in zip((queries, documents), names, strict=True)]
    expected = F.cross_entropy(20 * before.similarity(*vectors), torch.arange(12))
    assert run.values("loss")[0] == pytest.approx(expected.item(), abs=1e-4)

    assert (after.max_seq_length, after.default_prompt_name) == (16, before.default_prompt_name)
    assert (after.prompts["query"], after.prompts["document"]) == ("query: ", "passage: " if roles else "query: ")
    assert [type(one) for one in after] == [type(one) for one in before]
    assert not dense or not torch.equal(after[2].linear.weight, before[2].linear.weight)
    file, output = write(tmp_path / "texts.csv", [{"text": text} for text in documents]), tmp_path / "out.npy"
    for name in {None, names[0]}:
        overrides = ["engine.device=cpu", *[f"task.prompt_name={name}"] * bool(name)]
        assert main(["predict", str(run.output), str(file), "--output", str(output), *overrides]) == 0
        np.testing.assert_allclose(np.load(output), after.encode(documents, prompt_name=name), atol=1e-5)


def test_a_source_with_a_dense_module_takes_adapters(new_run, bert, tmp_path, capsys):
    source, valid = with_recipe(bert, tmp_path / "source", {}, dense=True), write(tmp_path / "valid.csv", paired(20, 1))
    run = new_run("embed", model=source, **{"model.lora.rank": 2, "data.valid": valid, **LAST}).finish()
    before, after = run.values("valid_loss")
    assert before != after == pytest.approx(evaluate(capsys, run.output, valid)["loss"], abs=1e-5)


def test_given_prompts_are_trained_with_and_exported(new_run, tmp_path):
    run = new_run("embed", **{"task.query_prompt": "'query: '"}).finish()
    (ours,) = predict(run.model, write(tmp_path / "a.csv", [{"text": "ba"}]), "task.prompt_name=query")
    assert ours["embedding"] == pytest.approx(sentence_transformer(run.model).encode("query: ba"), abs=1e-5)
    assert sentence_transformer(run.model).prompts["query"] == "query: "


def test_too_large_a_size_is_refused(new_run, capsys):
    assert "sizes of up to 32" in new_run("embed", **{"task.matryoshka": 64}).refusal(capsys)


@pytest.mark.parametrize(("rows", "loss"), [(judged_pairs, "contrastive"), (scored_pairs, "cosent")])
def test_labels_and_scores_are_learned_and_scored_by_spearman(new_run, tmp_path, capsys, rows, loss):
    from scipy.stats import spearmanr

    run = new_run("embed", rows(150), **{"train.epochs": 4}).finish()
    assert f"The loss is {loss}" in capsys.readouterr().out
    assert max(run.values("valid_spearman")) > run.values("valid_spearman")[0]
    test, model = rows(20, seed=1), sentence_transformer(run.model)
    first, second, labels = zip(*(row.values() for row in test), strict=True)
    cosines = model.similarity_pairwise(model.encode(first), model.encode(second))
    ours = evaluate(capsys, run.model, write(tmp_path / "test.csv", test))
    assert ours["spearman"] == pytest.approx(spearmanr(labels, cosines).statistic, abs=1e-4)


def test_a_run_on_pairs_may_be_validated_on_scored_pairs(new_run, tmp_path):
    valid = write(tmp_path / "sts.csv", scored_pairs(20))
    assert (
        len(new_run("embed", **{"data.valid": valid, "task.loss": "in_batch"}).finish().values("valid_spearman")) == 2
    )


def test_the_prompt_that_all_rows_bring_becomes_the_models(new_run):
    rows = [{"query": row["anchor"], "pos": [row["positive"]], "prompt": "query: "} for row in paired(40)]
    given = new_run("embed", paired(40), "given", **{"task.query_prompt": "'query: '"}).finish()
    run = new_run("embed", rows).finish()
    assert run.values("loss") == given.values("loss")
    assert sentence_transformer(run.model).prompts["query"] == "query: "


@pytest.mark.parametrize("pooling", ["cls", "last"])
def test_a_source_without_a_pooling_takes_that_of_the_key(new_run, tmp_path, capsys, pooling):
    run = new_run("embed", **{"task.pooling": pooling}).finish()
    model, (ours,) = sentence_transformer(run.model), predict(run.model, write(tmp_path / "a.csv", [{"text": "ba da"}]))
    assert model[1].pooling_mode.startswith(pooling)
    assert ours["embedding"] == pytest.approx(model.encode("ba da"), abs=1e-5)
    assert "for a source that has none" in refusal(capsys, "evaluate", run.model, "a.csv", "task.pooling=mean")


def test_a_run_that_turns_the_prompts_off_exports_no_default_prompt(new_run, bert, tmp_path):
    source = with_recipe(bert, tmp_path / "source", prompts={"any": "query: "}, default_prompt_name="any")
    run = new_run("embed", model=source, **{"task.query_prompt": "''", "task.document_prompt": "''"}).finish()
    (ours,) = predict(run.model, write(tmp_path / "a.csv", [{"text": "ba"}]), "task.prompt_name=query")
    assert ours["embedding"] == pytest.approx(sentence_transformer(run.model).encode("ba", prompt=""), abs=1e-5)


@pytest.mark.parametrize("prompt", ["", "ko "])
def test_a_new_prompt_for_documents_replaces_the_sources_passage_prompt(new_run, bert, tmp_path, prompt):
    source = with_recipe(bert, tmp_path / "source", prompts={"query": "query: ", "passage": "passage: "})
    run = new_run("embed", model=source, **{"task.document_prompt": prompt}).finish()
    file, expected = write(tmp_path / "a.csv", [{"text": "ba"}]), sentence_transformer(run.model).encode(f"{prompt}ba")
    for name in ("document", "passage"):
        (ours,) = predict(run.model, file, f"task.prompt_name={name}")
        assert ours["embedding"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("row", "prompt", "text", "unused"),
    [
        ({"question": "ba", "passage": "be"}, "query", "ba", "'passage'"),
        ({"question": "ba", "passage": "be"}, "document", "be", "'question'"),
        ({"_id": "7", "title": "ba", "text": "be"}, "document", "ba be", None),
        ({"_id": "7", "title": "ba", "text": "be"}, "query", "be", "'title + text'"),
        ({"question": "ba"}, "document", "ba", None),
    ],
)
def test_the_texts_are_those_of_their_role(embedder, tmp_path, capsys, row, prompt, text, unused):
    (ours,) = predict(embedder, write(tmp_path / "a.jsonl", [row]), f"task.prompt_name={prompt}")
    said = "".join(capsys.readouterr())
    assert f"and not of {unused}" in said if unused else "and not of" not in said
    assert ours["embedding"] == pytest.approx(sentence_transformer(embedder).encode(text, prompt_name=prompt), abs=1e-5)
