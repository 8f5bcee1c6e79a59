"""Numbers in any units, weights, thresholds and long texts."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import bert_engine
from bert_engine.data.examples.packing import Buckets
from tests.tasks.toys import FILLERS, TOPICS, WORDS, evaluate, labelled, predict, read, tagged, task_of, write

LEARNS = {"train.epochs": 8, "train.batch_size": 16}


@pytest.mark.parametrize("settings", [{}, {"model.lora.rank": 2}])
def test_a_regression_learns_alike_in_any_units_and_predicts_in_them(new_run, settings):
    values, runs = {"sport": -1.5, "news": 0.25, "art": 2}, []
    for name, factor, offset in (("small", 1, 0), ("large", 1000, 5000)):
        rows = [row | {"label": values[row["label"]] * factor + offset} for row in labelled(90)]
        runs.append(new_run("classify", rows, name, **LEARNS, **settings, **{"task.kind": "number"}).finish())
    assert runs[1].values("valid_pearson") == pytest.approx(runs[0].values("valid_pearson"), abs=0.01)
    texts = [row["text"] for row in rows]
    ours = [
        [one["score"] for one in bert_engine.load(run.model, {"engine.device": "cpu"}).predict(texts)] for run in runs
    ]
    assert ours[1] == pytest.approx(np.array(ours[0]) * 1000 + 5000, abs=5) and np.ptp(ours[1]) > 1000
    theirs = transformers.pipeline("text-classification", str(runs[1].model), device="cpu")(texts)
    assert [one["score"] for one in theirs] == pytest.approx(ours[1], abs=0.05)
    if settings:
        adapter = bert_engine.load(runs[1].output / "adapter", {"engine.device": "cpu", "task.name": "classify"})
        assert [one["score"] for one in adapter.predict(texts)] == pytest.approx(ours[1], abs=0.05)
    again = new_run("classify", rows[::2], "again", runs[1].model, **{"task.kind": "number", "engine.optimizer.lr": 0})
    assert [one["score"] for one in predict(again.finish().model, runs[1].settings["data.train"])] == pytest.approx(
        ours[1], abs=0.05
    )


def loss_of(task, examples, logits):
    """In three micro-batches with filler, whose logits are NaN-free noise."""
    total, weights = 0, task.weight(examples)
    for rows in np.array_split(np.arange(examples.count), 3):
        some = examples.take(rows)
        batch = task.pack_for_loss(some, Buckets(examples, len(rows) + 1, 40)(some))
        own = (
            logits[examples["ids"].offsets[rows[0]] : examples["ids"].offsets[rows[-1] + 1]]
            if task.head == "tag"
            else logits[rows]
        )
        filled = torch.cat([own, torch.randn(len(batch["targets"]) - len(own), logits.shape[1])])
        total += task.loss(lambda filled=filled, **_: filled, batch) * weights[rows].sum() / weights.sum()
    return total.item()


@pytest.mark.parametrize("given", ["balanced", [0.5, 3, 1]])
@pytest.mark.parametrize("kind", ["single", "multi", "soft"])
def test_weighted_losses_are_torchs(bert, tmp_path, kind, given):
    from sklearn.utils.class_weight import compute_class_weight

    ids, by_row, logits = torch.tensor([0, 0, 0, 0, 1, 2, 2]), torch.rand(7) + 0.1, torch.randn(7, 3)
    targets = {"single": ids, "multi": F.one_hot(ids).float(), "soft": F.one_hot(ids) * 0.7 + 0.1}[kind]
    rows = [{"text": "ba", "label": label, "w": w} for label, w in zip(targets.tolist(), by_row.tolist(), strict=True)]
    task = task_of("classify", bert, **{"task.class_weights": given, "data.weight_column": "w"})
    examples = read(task, write(tmp_path / "a.jsonl", [*rows, rows[0] | {"w": 0}]))
    balanced = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=ids.numpy()))
    if kind != "single":
        balanced = (7 - targets.sum(0)) / targets.sum(0) if kind == "multi" else 7 / 3 / targets.sum(0)
    weights = (balanced if given == "balanced" else torch.tensor(given)).float()
    if kind == "multi":
        each = F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="none").mean(1)
    else:
        each = F.cross_entropy(logits, targets, weights, reduction="none")
    expected = (each * by_row).sum() / (by_row * (weights[ids] if kind == "single" else 1)).sum()
    assert loss_of(task.fitted(examples), examples, logits) == pytest.approx(expected.item(), rel=1e-5)


def test_the_weighted_loss_of_tags_is_torchs(bert, tmp_path):
    task, weights = task_of("tag", bert, **{"task.class_weights": [0.1, 1, 2, 3, 4]}), torch.tensor([0.1, 1, 2, 3, 4])
    examples = read(task, write(tmp_path / "a.conll", tagged(9)))
    logits, targets = (
        torch.randn(examples.tokens, 5),
        task.pack_for_loss(examples, task.pack(examples, range(9)).shape)["targets"],
    )
    assert loss_of(task.fitted(examples), examples, logits) == pytest.approx(
        F.cross_entropy(logits, targets, weights).item(), rel=1e-5
    )


@pytest.mark.parametrize("several", [False, True])
def test_tuned_thresholds_are_those_of_the_kept_model_and_stay_with_it(new_run, tmp_path, capsys, several):
    rows, valid = (
        [row | {"label": [row["label"]] if several else row["label"] == "art"} for row in labelled(90, seed)]
        for seed in (0, 1)
    )
    file = write(tmp_path / "valid.jsonl", [row for row in valid if len(row["text"]) > 12])
    run = new_run("classify", rows, **{"task.threshold": "auto", "data.valid": file, "train.valid_every": 1})
    metrics, name = bert_engine.train("classify", run.settings).metrics, "macro_f1"
    assert "tuned on these rows" in capsys.readouterr().out
    model = run.model.rename(tmp_path / "moved")
    assert evaluate(capsys, model, file)[name] == pytest.approx(metrics[f"valid_{name}"])
    assert evaluate(capsys, model, file, "task.threshold=0.5")[name] < metrics[f"valid_{name}"]
    cuts = bert_engine.load(model).config.task.threshold
    for answer in predict(model, file):
        chances = answer["probabilities"]
        if several:
            assert answer["labels"] == [label for label, cut in zip(chances, cuts, strict=True) if chances[label] > cut]
        else:
            assert (
                answer["label"] == str(chances["true"] > cuts).lower() and answer["score"] == chances[answer["label"]]
            )


def decided_late(count, seed):
    draw = random.Random(seed)
    return [
        {
            "text": " ".join(
                [*draw.choices(FILLERS, k=draw.randint(14, 30)), *TOPICS[topic][:2], *draw.choices(FILLERS, k=3)]
            ),
            "label": topic,
        }
        for topic in ["art", "news"] * (count // 2)
    ]


def test_a_label_that_is_decided_after_the_first_window_needs_windows(new_run, tmp_path, capsys):
    test, scores = write(tmp_path / "test.csv", decided_late(100, 1)), {}
    for way in ("cut", "windows"):
        run = new_run(
            "classify", decided_late(100, 0), way, **LEARNS, **{"task.long_texts": way, "data.seq_length": 16}
        )
        scores[way] = evaluate(capsys, run.finish().model, test)["accuracy"]
    assert scores["cut"] < 0.65 and scores["windows"] > 0.95 and len(predict(run.model, test)) == 100


def test_windows_overlap_and_cover_the_longer_text_beside_the_other(bert):
    task = task_of("classify", bert, **{"task.long_texts": "windows", "data.seq_length": 13, "data.pair_column": "b"})
    examples = task.prepare([["ba be", " ".join(WORDS[:20])], ["", ""], [" ".join(WORDS[:9]), "ba"]])
    assert examples["lengths"].lengths.tolist() == [3, 1, 1]
    expected = " ".join(f"[CLS] ba be [SEP] {' '.join(WORDS[start : start + 8])} [SEP]" for start in (0, 6, 12))
    assert task.tokenizer.decode(examples["ids"][0]) == expected


@pytest.mark.parametrize("units", [[(1000, 5000), (1, 0)], [(1, 0), (1, 2020)], [(1, 0), (1e5, 1e6)]])
def test_a_kept_head_learns_numbers_in_other_units_than_its_own(new_run, bert, units, device):
    values, source = {"sport": -1.5, "news": 0.25, "art": 2}, bert
    settings = LEARNS | {"task.kind": "number", "engine.device": device.type}
    for name, (factor, offset) in zip(("first", "second"), units, strict=True):
        rows = [row | {"label": values[row["label"]] * factor + offset} for row in labelled(90)]
        source = new_run("classify", rows, name, source, **settings).finish().model
    found = bert_engine.load(source, {"engine.device": "cpu"}).predict(rows)
    assert np.abs([one["score"] - row["label"] for one, row in zip(found, rows, strict=True)]).mean() < 0.4 * factor


def test_a_head_without_a_bias_gives_numbers_in_the_users_units(new_run, model_of):
    rows = [row | {"label": {"sport": 100.5, "news": 300, "art": 800}[row["label"]]} for row in labelled(90)]
    run = new_run("classify", rows, model=model_of("Qwen3", "Model"), **LEARNS).finish()
    theirs = transformers.pipeline("text-classification", str(run.model), device="cpu")([row["text"] for row in rows])
    assert np.abs([one["score"] - row["label"] for one, row in zip(theirs, rows, strict=True)]).mean() < 100


@pytest.mark.parametrize(("kind", "threshold"), [("single", "0.001"), ("multi", "[0.999,0.001]")])
def test_thresholds_go_by_the_declared_labels_whatever_the_order_of_a_kept_head(new_run, model_of, kind, threshold):
    rows = [row for row in labelled(30) if row["label"] != "news"]
    keys = {"task.labels": "[sport,art]", "task.kind": kind, "task.threshold": threshold, "train.steps": 1}
    run = new_run("classify", rows, model=model_of("Bert", "ForSequenceClassification", ("art", "sport")), **keys)
    for steps in (1, 2):
        answer = bert_engine.load(run.finish(**{"train.steps": steps}).model, {"engine.device": "cpu"}).predict("ba")
        assert (answer["labels"] if kind == "multi" else [answer["label"]]) == ["art"]


def test_weights_and_thresholds_go_by_the_listed_columns_whatever_the_order_of_a_kept_head(new_run, model_of, capsys):
    rows = [{"text": row["text"], "sport": n % 2, "art": n % 3 // 2} for n, row in enumerate(labelled(30))]
    keys = {"data.label_column": "[sport,art]", "task.class_weights": "[5,2]", "task.threshold": "[0.999,0.001]"}
    run = new_run("classify", rows, model=model_of("Bert", "ForSequenceClassification", ("art", "sport")), **keys)
    assert bert_engine.load(run.finish().model, {"engine.device": "cpu"}).predict("ba")["labels"] == ["art"]
    assert "Class weights: art 2, sport 5" in capsys.readouterr().out
