"""The contrastive loss, and embeddings beside sentence-transformers'."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bert_engine.cli import main
from bert_engine.losses import in_batch as losses
from bert_engine.losses.in_batch import ContrastiveLoss
from tests.tasks.toys import WORDS, evaluate, paired, predict, read, refusal, task_of, write

PROMPTS = {"query": "query: ", "document": "passage: "}


def open_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def with_recipe(bert, folder, pooling, dense=False, **model):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(str(bert), max_seq_length=16), modules.Pooling(32, **pooling)]
    parts += [modules.Dense(parts[1].get_embedding_dimension(), 12), modules.Normalize()] if dense else []
    SentenceTransformer(modules=parts, device="cpu", **model).save(str(folder), create_model_card=False)
    return folder


def test_the_loss_is_cross_entropy_over_positives_and_negatives_summed_over_sizes(monkeypatch):
    embeddings, anchors = torch.randn(9, 8, requires_grad=True), torch.tensor([0, 2, 5, 7])
    candidates, expected = [1, 3, 6, 8, 4], 0
    for size in (8, 4):
        unit = F.normalize(embeddings[:, :size], dim=1)
        expected += F.cross_entropy(5 * unit[anchors] @ unit[candidates].T, torch.arange(4))
    loss = ContrastiveLoss(5, [8, 4])
    torch.testing.assert_close(loss(embeddings, anchors, torch.arange(9)), expected)
    monkeypatch.setattr(losses, "_ANCHORS_AT_ONCE", 3)
    found = loss.with_gradient(embeddings, anchors, torch.arange(9))
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, embeddings)))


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
    assert "a.csv, line 4: left out" in task.said[0]


def test_pairs_are_learned_and_a_plain_encoder_loads_in_sentence_transformers(new_run, tmp_path, capsys, bert):
    run = new_run("embed", paired(300, negatives=1), **{"train.epochs": 4, "task.matryoshka": "[16,8]"}).finish()
    assert "The first 8 dimensions" in capsys.readouterr().out
    rows = paired(60, seed=1)
    file, model = write(tmp_path / "test.csv", rows), open_model(run.model)
    scores = model.similarity(*(model.encode([row[key] for row in rows]) for key in ("anchor", "positive")))
    ranks = (scores >= scores.diagonal()[:, None]).sum(1).numpy()
    ours = evaluate(capsys, run.output, file)
    assert (ours["recall_at_1"], ours["mrr"]) == pytest.approx(((ranks == 1).mean(), (1 / ranks).mean()))
    assert ours["mrr"] > evaluate(capsys, bert, file, "task.name=embed")["mrr"] + 0.1


@pytest.mark.parametrize(
    ("pooling", "dense", "model"),
    [
        ({"pooling_mode": "cls"}, False, {"prompts": {"any": "query: "}, "default_prompt_name": "any"}),
        ({"pooling_mode": "mean", "include_prompt": False}, True, {"prompts": PROMPTS}),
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
    valid = write(tmp_path / "valid.jsonl", paired(12, 1))
    run = new_run("embed", rows, model=source, **{"data.valid": valid, "train.epochs": 2}).finish()

    before, after, roles = open_model(source), open_model(run.model), "query" in model["prompts"]
    names = ("query", "document") if roles else (None, None)
    vectors = [before.encode(texts, prompt_name=name) for texts, name in zip((queries, documents), names, strict=True)]
    expected = F.cross_entropy(20 * before.similarity(*vectors), torch.arange(12))
    assert run.values("loss")[0] == pytest.approx(expected.item(), abs=1e-4)

    assert (after.max_seq_length, after.prompts) == (16, before.prompts)
    assert [type(one) for one in after] == [type(one) for one in before]
    assert not dense or not torch.equal(after[2].linear.weight, before[2].linear.weight)
    file, output = write(tmp_path / "texts.csv", [{"text": text} for text in documents]), tmp_path / "out.npy"
    for name in {None, names[0]}:
        overrides = ["engine.device=cpu", *[f"task.prompt_name={name}"] * bool(name)]
        assert main(["predict", str(run.output), str(file), "--output", str(output), *overrides]) == 0
        np.testing.assert_allclose(np.load(output), after.encode(documents, prompt_name=name), atol=1e-5)


def test_a_source_with_a_dense_module_takes_adapters(new_run, bert, tmp_path, capsys):
    source, valid = with_recipe(bert, tmp_path / "source", {}, dense=True), write(tmp_path / "valid.csv", paired(20, 1))
    run = new_run("embed", model=source, **{"model.lora.rank": 2, "data.valid": valid}).finish()
    before, after = run.values("valid_loss")
    assert before != after == pytest.approx(evaluate(capsys, run.output, valid)["loss"], abs=1e-5)


def test_given_prompts_are_trained_with_and_exported(new_run, tmp_path):
    run = new_run("embed", **{"task.query_prompt": "'query: '"}).finish()
    (ours,) = predict(run.model, write(tmp_path / "a.csv", [{"text": "ba"}]), "task.prompt_name=query")
    assert ours["embedding"] == pytest.approx(open_model(run.model).encode("query: ba"), abs=1e-5)
    assert open_model(run.model).prompts["query"] == "query: "


def test_a_module_that_we_do_not_compute_and_too_large_a_size_are_refused(new_run, bert, tmp_path, capsys):
    assert "sizes of up to 32" in new_run("embed", **{"task.matryoshka": 64}).refusal(capsys)
    source = shutil.copytree(bert, tmp_path / "source")
    modules = [
        {"path": "", "type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Pooling", "LSTM")
    ]
    (source / "modules.json").write_text(json.dumps(modules))
    assert "LSTM" in refusal(capsys, "evaluate", source, write(tmp_path / "a.csv", paired(4)))
