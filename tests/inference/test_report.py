"""The scores of each class, the confusion matrix and the mistakes, from a run and from `evaluate`."""

import csv
from collections import Counter
from itertools import pairwise

import pytest
from PIL import Image

import bert_engine
from bert_engine.inference.report import confusion
from bert_engine.training.checkpoints.best import Best
from tests.tasks.toys import evaluate, labelled, predict, refusal, tagged, write

NAMES = ("=1+1", "$x$ <b>", "a: b")


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_tables_are_scikit_learns_and_labels_stay_text(model_of, tmp_path, capsys):
    from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

    model = model_of("Bert", "ForSequenceClassification", NAMES)
    rows = [{"text": f"@{row['text']}", "label": NAMES[number % 3]} for number, row in enumerate(labelled(60))]
    file, folder = write(tmp_path / "test.csv", rows), tmp_path / "report"
    evaluate(capsys, model, file, "--output", str(folder))
    answers, shown = predict(model, file), {name: "'" * (name[0] == "=") + name for name in NAMES}
    sides = [shown[row["label"]] for row in rows], [shown[answer["label"]] for answer in answers]
    theirs = precision_recall_fscore_support(*sides, labels=list(shown.values()), zero_division=0)
    for key, expected in zip(("precision", "recall", "f1", "count"), theirs, strict=True):
        assert [float(row[key]) for row in table(folder / "classes.csv")] == pytest.approx(expected, abs=1e-6)
    cells = {(row["actual"], row["predicted"]): int(row["count"]) for row in table(folder / "confusion.csv")}
    ours = [[cells.get((one, other), 0) for other in shown.values()] for one in shown.values()]
    assert ours == confusion_matrix(*sides, labels=list(shown.values())).tolist()
    wrong = sorted((at for at in range(60) if sides[0][at] != sides[1][at]), key=lambda at: -answers[at]["score"])
    found = [(row["file"], int(row["line"]), row["text"], row["predicted"]) for row in table(folder / "mistakes.csv")]
    assert found == [(str(file), at + 2, f"'{rows[at]['text']}", sides[1][at]) for at in wrong]
    assert Image.open(folder / "confusion.png").width > 100


def test_each_entity_that_lowers_the_f1_is_a_mistake_in_its_context(model_of, tmp_path):
    model, rows = model_of("Bert", "ForTokenClassification", ("O", "B-art", "I-art", "B-sport", "I-sport")), tagged(20)
    loaded = bert_engine.load(model, {"engine.device": "cpu", "data.seq_length": 10})
    loaded.evaluate(write(tmp_path / "a.jsonl", rows), tmp_path / "report")
    mistakes, classes = (table(tmp_path / "report" / f"{name}.csv") for name in ("mistakes", "classes"))
    for row in classes:
        missed = sum(one["actual"] == row["class"] for one in mistakes)
        assert missed == round(int(row["count"]) * (1 - float(row["recall"]))) > 0
    for one in mistakes:
        row, (before, _, rest) = rows[int(one["line"]) - 1], one["text"].partition("[[")
        assert before + rest.replace("]]", "") == " ".join(row["tokens"])
        assert not one["actual"] or row["ner_tags"][len(before.split())] == f"B-{one['actual']}"


@pytest.mark.parametrize(
    "label", [lambda row: row["label"], lambda row: [row["label"]], lambda row: len(row["label"]) / 3]
)
def test_a_run_reports_on_the_model_that_it_keeps_also_after_a_stop(new_run, tmp_path, capsys, monkeypatch, label):
    rows, valid = ([row | {"label": label(row)} for row in labelled(45, seed)] for seed in (0, 1))
    file = write(tmp_path / "valid.jsonl", [row for row in valid if len(row["text"]) > 12])
    settings = {"train.steps": 4, "train.valid_every": 1, "train.checkpoint_every": 1, "train.keep_checkpoints": 1}
    run = new_run("classify", rows, **settings, **{"data.valid": file})
    monkeypatch.setattr(Best, "_beats", lambda *_: False)  # The first step stays the best.
    run.finish(**{"train.steps": 2}).finish()
    evaluate(capsys, run.model, file, "--output", str(tmp_path / "again"))
    ours, again = (table(folder / "mistakes.csv") for folder in (run.output / "report", tmp_path / "again"))
    last = "error" if isinstance(rows[0]["label"], float) else "confidence"
    assert ours and {row["line"]: float(row[last]) for row in ours} == pytest.approx(
        {row["line"]: float(row[last]) for row in again}, abs=1e-5
    )


def test_a_report_overwrites_only_a_report(model_of, tmp_path, capsys):
    model, file = (
        model_of("Bert", "ForSequenceClassification", ("art", "news", "sport")),
        write(tmp_path / "classes.csv", labelled(6)),
    )
    assert "would overwrite classes.csv" in refusal(capsys, "evaluate", model, file, "--output", tmp_path)
    for _ in range(2):
        evaluate(capsys, model, file, "--output", str(tmp_path / "report"))
    arguments = (tmp_path / "report/mistakes.csv", "data.label_column=actual", "--output", tmp_path / "report")
    assert "which is read" in refusal(capsys, "evaluate", model, *arguments)


def test_the_picture_has_room_for_each_class_up_to_a_hundred():
    sizes = [
        confusion.draw(names, Counter(pairwise(names))).height
        for names in ([str(n) for n in range(count)] for count in (77, 100, 5000))
    ]
    assert 77 * 20 < sizes[0] < sizes[1] == pytest.approx(sizes[2], abs=40)
