"""After `prepare`, a fine-tuning run needs no network."""

import pytest

from bert_engine.cli import main
from tests.tasks.toys import TOPICS, Run, labelled, paired, save_model, tagged, write
from tests.training.runs import serve_as_hub


@pytest.mark.parametrize(("task", "rows"), [("classify", labelled), ("tag", tagged), ("embed", paired)])
def test_prepare_fetches_the_model_of_a_fine_tuning_run(monkeypatch, tmp_path, task, rows):
    go_offline = serve_as_hub(monkeypatch, save_model(tmp_path / "hub", "Bert"), tmp_path / "fetched")
    run = Run(task, "someone/model", write(tmp_path / "train.jsonl", rows(90)), tmp_path / "run", {})
    assert main(["prepare", *run.arguments()[1:]]) == 0
    go_offline()
    assert main(run.arguments()) == 0 and (run.output / "model/model.safetensors").is_file()


def test_prepare_names_a_missing_file(tmp_path, capsys):
    model = save_model(tmp_path / "model", "Bert")
    assert main(["prepare", "classify", f"model.init_from={model}", f"data.train={tmp_path}/none.csv"]) == 1
    assert "none.csv" in capsys.readouterr().err


def test_prepare_fetches_a_teacher(monkeypatch, tmp_path):
    teacher = save_model(tmp_path / "hub", "Bert", "ForSequenceClassification", labels=list(TOPICS))
    go_offline, train = serve_as_hub(monkeypatch, teacher, tmp_path / "fetched"), tmp_path / "train.jsonl"
    student, keys = save_model(tmp_path / "student"), {"task.teacher": "someone/teacher"}
    run = Run("classify", student, write(train, labelled(90)), tmp_path / "run", keys)
    assert main(["prepare", *run.arguments()[1:]]) == 0
    go_offline()
    assert main(run.arguments()) == 0
