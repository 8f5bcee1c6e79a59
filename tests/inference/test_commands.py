"""`evaluate` and `predict` on models that no run of ours made."""

import json
import os
import weakref

import numpy as np
import pytest
import torch
import transformers

from bert_engine.cli import main
from bert_engine.tasks.classify.task import Classify
from tests.tasks.toys import TOPICS, evaluate, labelled, predict, refusal, tagged, wordpiece, write


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,text\n1,ba be\n2,\n,\n4,ka\n"),
        ("a.csv", 'text\nba be\n\n""\nka\n'),
        ("a.txt", "ba be\n\n \nka"),
        ("a.jsonl", '{"text": "ba be"}\n{"text": null}\n{"text": ""}\n{"text": "ka"}\n'),
    ],
)
def test_a_prediction_keeps_its_row_also_for_an_empty_text(classifier, tmp_path, small_chunks, name, content):
    (tmp_path / name).write_text(content)
    theirs = transformers.pipeline("text-classification", str(classifier), device="cpu")(["ba be", "", "", "ka"])
    ours = predict(classifier, tmp_path / name)
    assert [one["score"] for one in ours] == pytest.approx([one["score"] for one in theirs], abs=1e-5)


@pytest.mark.parametrize("rows", [0, 3])
def test_an_array_has_a_row_for_each_text_even_for_none(model_of, tmp_path, small_chunks, rows):
    model, file, output = model_of("Bert", "Model"), tmp_path / "a.txt", tmp_path / "new/out.npy"
    file.write_text("".join(["ba\n", "\n", "be bi\n"][:rows]))
    assert main(["predict", str(model), str(file), "--output", str(output), "engine.device=cpu"]) == 0
    expected = np.array([one["embedding"] for one in predict(model, file)], np.float32).reshape(rows, 32)
    np.testing.assert_allclose(np.load(output), expected, atol=1e-6, strict=True)


def test_predict_holds_a_few_chunks_however_many_rows_there_are(classifier, tmp_path, small_chunks, monkeypatch):
    alive, most, prepare = weakref.WeakSet(), [], Classify.prepare

    def counting(problem, rows):
        examples = prepare(problem, rows)
        alive.add(examples["ids"])
        most.append(len(alive) * len(rows))
        return examples

    monkeypatch.setattr(Classify, "prepare", counting)
    assert len(predict(classifier, write(tmp_path / "a.csv", labelled(600)))) == 600
    assert max(most) <= 50


def test_a_fault_leaves_the_output_and_the_input_as_they_were(classifier, bert, tmp_path, capsys):
    file, output = tmp_path / "a.jsonl", tmp_path / "out.jsonl"
    file.write_text('{"text": "ba"}\n{"text": \n')
    output.write_text("mine")
    assert "a.jsonl, line 2" in refusal(capsys, "predict", classifier, file, "--output", output)
    file.write_text('{"text": "ba"}')
    for arguments, message in [
        ([file], "is the file that is read"),
        ([tmp_path], "is a folder"),
        ([tmp_path / "out.xlsx"], "go into a .jsonl"),
        ([output, "data.label_column=x"], "has no effect here"),
        ([output, "data.header=false", "data.text_column=body"], "must be a number from 1"),
        ([output, "data.keep_columns=[id]"], "no column 'id'"),
        ([tmp_path / "out.npy"], "only embeddings"),
        ([output, "data.text_column=body"], "no column 'body'"),
        ([output, "data.text_colum=body"], "did you mean data.text_column"),
        ([output, "engine.optimizer.lr=1"], "has no effect here"),
        ([output, "data.seq_length=41"], "must be at most 40"),
        ([output, "task.name=tag"], "has no head for the task tag"),
    ]:
        assert message in refusal(capsys, "predict", classifier, file, "--output", *arguments)
    assert "fill-mask" in refusal(capsys, "predict", bert, file, "--output", output)
    assert output.read_text() == "mine" and sorted(os.listdir(tmp_path)) == ["a.jsonl", "out.jsonl"]


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_results_follow_what_the_standard_output_holds(classifier, tmp_path, monkeypatch, capfd, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("ba\nbe\n")
    print("earlier", flush=True)
    assert main(["predict", str(classifier), "a.txt", "--output", name, "engine.device=cpu"]) == 0
    first, *results = capfd.readouterr().out.splitlines()
    assert (first, list(map(json.loads, results))) == ("earlier", predict(classifier, tmp_path / "a.txt"))
    assert not (tmp_path / "-").exists()


def test_new_texts_may_be_under_text_whatever_the_run_called_them(new_run, tmp_path):
    rows = [{"body": row["text"], "label": row["label"]} for row in labelled(30)]
    run = new_run("classify", rows, **{"data.text_column": "body"}).finish()
    assert predict(run.output, write(tmp_path / "a.csv", labelled(30))) == predict(
        run.model, write(tmp_path / "b.csv", rows)
    )


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification", "Model"])
def test_a_family_that_is_not_ours_runs_through_transformers(tmp_path, capsys, head):
    tokenizer, sizes = wordpiece(), {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    names = tuple(TOPICS) if "Sequence" in head else ("O", "B-art", "I-art", "B-sport")
    config = transformers.AlbertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.5, **sizes)
    config.id2label = dict(enumerate(names))
    model = getattr(transformers, f"Albert{head}")(config).eval()
    for saved in (model, tokenizer):
        saved.save_pretrained(tmp_path / "model")
    rows = [{"tokens": row["text"].split()} if "Token" in head else row for row in labelled(39)]
    ours = predict(tmp_path / "model", write(tmp_path / "a.jsonl", rows))
    assert "through transformers" in capsys.readouterr().err
    for row, answer in zip(labelled(39), ours, strict=True):
        with torch.no_grad():
            theirs = model(**tokenizer(row["text"], return_tensors="pt"))[0][0]
        if head == "Model":
            assert answer["embedding"] == pytest.approx(theirs.mean(0).tolist(), abs=1e-4)
        elif "Token" in head:
            assert answer["tags"] == [names[one] for one in theirs.argmax(1)[1:-1]]
        else:
            assert list(answer["probabilities"].values()) == pytest.approx(theirs.softmax(0).tolist(), abs=1e-4)


def test_the_loss_is_that_of_transformers(classifier, model_of, tmp_path, capsys):
    rows, tokenizer = labelled(30), wordpiece()
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(classifier)
    expected = model(**inputs, labels=torch.arange(30) // 10).loss.item()
    assert evaluate(capsys, classifier, write(tmp_path / "a.csv", rows))["loss"] == pytest.approx(expected, abs=1e-5)
    tagger = model_of("Bert", "ForTokenClassification", ("O", "B-art"))
    assert "line" in refusal(capsys, "evaluate", tagger, write(tmp_path / "a.conll", tagged(9)))


def test_a_masked_language_model_is_scored_on_text(bert, tmp_path, capsys):
    scores = evaluate(capsys, bert, write(tmp_path / "a.jsonl", labelled(90)))
    assert scores.keys() == {"loss", "accuracy"} and scores["loss"] == pytest.approx(np.log(len(wordpiece())), abs=1.5)
