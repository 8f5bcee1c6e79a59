"""A teacher labels the rows, and a student starts from some of a source's layers."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bert_engine
from bert_engine.inference.stored_keys import write_keys
from bert_engine.tasks import scale
from tests.tasks.toys import Run, evaluate, labelled, read, tagged, task_of, write

LEARNS = {"train.epochs": 8, "train.batch_size": 16}


@pytest.fixture(scope="module")
def teacher(bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    return Run("classify", bert, write(folder / "a.csv", labelled(150)), folder / "run", LEARNS).finish().model


def test_a_student_with_another_tokenizer_and_order_of_classes_learns_from_plain_text(
    teacher, model_of, tmp_path, capsys
):
    (tmp_path / "texts.txt").write_text("".join(row["text"] + "\n" for row in labelled(240, 1)))
    source = model_of("Roberta", "ForSequenceClassification", ("sport", "art", "news"))
    run = Run("classify", source, tmp_path / "texts.txt", tmp_path / "run", LEARNS | {"task.teacher": teacher}).finish()
    assert "by the teacher's answer for the 240 that have none" in capsys.readouterr().out
    assert evaluate(capsys, run.model, write(tmp_path / "test.csv", labelled(60, 2)))["accuracy"] > 0.85


@pytest.mark.parametrize("labels", [("b", "a"), ("score",)])
def test_training_takes_the_teachers_outputs_and_validation_the_files_labels(
    new_run, model_of, tmp_path, capsys, monkeypatch, labels
):
    monkeypatch.setattr(scale, "_OTHER_UNITS", 1e-6)  # A head is rescaled unless it gives each row its own target.
    name = model_of("Bert", "ForSequenceClassification", labels)
    rows = [
        {"text": row["text"], "label": ("ab" if labels[1:] else (0.5, 2))[n % 2]} for n, row in enumerate(labelled(30))
    ]
    valid = write(tmp_path / "valid.csv", [row | {"text": row["text"] + " ba"} for row in rows])
    settings = {"task.teacher": name, "data.valid": valid, "engine.optimizer.lr": 0}
    run = new_run(
        "classify", [*rows[:20], *({"text": row["text"]} for row in rows[20:])], model=name, **settings
    ).finish()
    assert run.values("gradient_norm")[0] < 1e-4  # The student is its teacher already.
    assert evaluate(capsys, run.model, valid)["loss"] == pytest.approx(run.values("valid_loss")[-1], rel=1e-4)


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_a_teacher_labels_the_rows_by_its_own_threshold(bert, model_of, tmp_path, kind):
    name = shutil.copytree(model_of("Bert", "ForSequenceClassification", ("a", "b")), tmp_path / "teacher")
    texts, keys = [row["text"] for row in labelled(40)], {"task.name": "classify", "task.kind": kind}
    chances = [
        one["probabilities"]["b"] for one in bert_engine.load(name, keys | {"engine.device": "cpu"}).predict(texts)
    ]
    threshold = sum(sorted(chances)[29:31]) / 2
    write_keys(name, keys | {"task.threshold": threshold})
    task = task_of("classify", bert, **{"task.teacher": name})
    task.load = lambda name, keys: bert_engine.load(name, {"engine.device": "cpu", **keys})
    taught = read(task, write(tmp_path / "a.jsonl", [{"text": text} for text in texts]))["taught"].values
    assert (taught[:, 1] > 0.5).tolist() == [chance > threshold for chance in chances]


def test_plain_text_has_no_column_of_groups(bert, teacher, tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("".join(row["text"] + "\n" for row in labelled(20)))
    run = Run("classify", bert, tmp_path / "texts.txt", tmp_path / "run", {"task.teacher": teacher})
    assert "data.group_column is for tables" in run.refusal(capsys, **{"data.group_column": "user"})


def test_a_teacher_that_does_not_fit_is_refused(new_run, teacher, bert, capsys):
    assert "task.teacher: " in new_run("classify", **{"task.teacher": bert}).refusal(capsys)
    assert "leave task.kind out" in new_run("classify", **{"task.teacher": teacher, "task.kind": "multi"}).refusal(
        capsys
    )


@pytest.mark.parametrize("as_words", [False, True])
def test_a_tagger_is_taught_the_entities_of_its_teacher(model_of, tmp_path, as_words):
    name = model_of("Bert", "ForTokenClassification", ("O", "B-X", "I-X"))
    given = [row["tokens"] if as_words else " ".join(row["tokens"]) for row in tagged(10)]
    expected = [
        [one["start"] for one in answer["entities"]]
        for answer in bert_engine.load(name, {"engine.device": "cpu"}).predict(given)
    ]
    run = Run(
        "tag",
        model_of("Roberta"),
        write(tmp_path / "a.jsonl", [{"text": one} for one in given]),
        tmp_path / "run",
        {"task.teacher": name},
    )
    sides = [load_file(path) for path in run.finish().output.glob("cache/examples-*")]
    starts = [int(start) for side in sides for start in side["spans.values"][side["targets.values"] > 0, 0]]
    firsts = [start for some in expected for start in some]
    assert firsts and all(starts.count(one) >= firsts.count(one) for one in firsts)


def test_a_tagger_without_a_scheme_teaches_its_own_tags_on_running_text(new_run, model_of):
    teacher = model_of("Bert", "ForTokenClassification", ("NOUN", "VERB"))
    rows = [{"text": " ".join(row["tokens"])} for row in tagged(20)]
    run = new_run("tag", rows, **{"task.teacher": teacher, "task.entities": False}).finish()
    found = bert_engine.load(run.model, {"engine.device": "cpu"}).predict(rows[0]["text"])["entities"]
    assert found and {one["label"] for one in found} <= {"NOUN", "VERB"}


@pytest.mark.parametrize(("family", "wanted", "kept"), [("Bert", 2, [0, 3]), ("ModernBert", "[0,2,3]", [0, 2, 3])])
def test_some_layers_of_a_source_make_a_smaller_model(new_run, model_of, family, wanted, kept):
    source = model_of(family, "ForSequenceClassification", ("art", "news", "sport"), num_hidden_layers=4)
    run = new_run("classify", model=source, **{"model.keep_layers": wanted, "engine.optimizer.lr": 0}).finish()
    small, whole = map(
        transformers.AutoModelForSequenceClassification.from_pretrained,
        (run.finish(**{"train.epochs": 2}).model, source),
    )
    owner, name = (whole.bert.encoder, "layer") if family == "Bert" else (whole.model, "layers")
    setattr(owner, name, torch.nn.ModuleList(getattr(owner, name)[layer] for layer in kept))
    ids = torch.arange(5, 35)[None]
    torch.testing.assert_close(small(ids).logits, whole(ids).logits)


@pytest.mark.parametrize("wanted", [0, 9, "[1,0]", "[0,9]"])
def test_layers_that_the_source_lacks_are_refused(new_run, capsys, wanted):
    assert "model.keep_layers must be" in new_run("classify", **{"model.keep_layers": wanted}).refusal(capsys)


def test_a_reranker_teaches_only_pairs(new_run, capsys):
    teacher, rows = new_run("rerank", name="teacher").finish().model, [{"text": row["text"]} for row in labelled(30)]
    assert "takes a pair of texts" in new_run("classify", rows, **{"task.teacher": teacher}).refusal(capsys)
    pairs = [row | {"second": "ba"} for row in rows]
    new_run("classify", pairs, "pairs", **{"task.teacher": teacher, "data.pair_column": "second"}).finish()


def test_a_student_reads_integers_as_its_teacher_did(new_run, model_of):
    rows = [row | {"label": int(row["label"] == "art")} for row in labelled(30)]
    source = model_of("Bert", "ForSequenceClassification", ("art", "other"))
    teacher = new_run("classify", rows, "teacher", source, **{"task.labels": "[other,art]"}).finish().model
    student = new_run("classify", rows, **{"task.teacher": teacher}).finish().model
    assert bert_engine.load(student, {"engine.device": "cpu"}).task.labels == ("other", "art")
