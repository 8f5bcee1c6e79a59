"""Runs that classify, beside transformers on their model/."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.models.families import TEXT_FAMILIES
from tests.tasks.toys import TOPICS, WORDS, evaluate, labelled, predict, write

LEARNS = {"train.epochs": 8, "train.batch_size": 16}


def their_logits(folder, *columns):
    model, found = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        *columns, padding=True, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        return model(**inputs).logits


def probabilities(answers):
    return torch.tensor([list(answer["probabilities"].values()) for answer in answers])


def test_a_sorted_file_is_learned_and_scored_as_scikit_learn_scores_the_pipeline(new_run, tmp_path, capsys):
    from sklearn.metrics import accuracy_score, f1_score

    rows = [{"question": row["text"], "topic": row["label"]} for row in labelled(150)]
    run = new_run(
        "classify", rows, suffix=".csv", **LEARNS, **{"data.text_column": "question", "data.label_column": "topic"}
    )
    run.finish()
    assert "Weakest classes" in capsys.readouterr().out
    assert len(run.values("valid_accuracy")) >= 8 and max(run.values("valid_accuracy")) > 0.9

    test = [
        {"question": row["text"], "topic": row["label"] if i % 7 else "art"} for i, row in enumerate(labelled(60, 1))
    ]
    theirs = transformers.pipeline("text-classification", str(run.model), device="cpu")(
        [row["question"] for row in test]
    )
    actual, guessed, file = (
        [row["topic"] for row in test],
        [one["label"] for one in theirs],
        write(tmp_path / "t.csv", test),
    )
    scores = evaluate(capsys, run.output, file)
    assert 0.8 < scores["accuracy"] == pytest.approx(accuracy_score(actual, guessed))
    assert scores["macro_f1"] == pytest.approx(f1_score(actual, guessed, average="macro"))
    ours = predict(run.output, file)
    assert [one["label"] for one in ours] == guessed
    assert [one["score"] for one in ours] == pytest.approx([one["score"] for one in theirs], abs=1e-5)


@pytest.mark.parametrize("family", sorted({*TEXT_FAMILIES} - {"Camembert"}))
def test_every_family_trains_on_pairs_that_are_cut_and_predicts_as_transformers(new_run, model_of, family, capsys):
    draw = random.Random(0)
    rows = [row | {"second": " ".join(draw.sample(WORDS, draw.randint(1, 20)))} for row in labelled(24)]
    settings = {"data.pair_column": "second", "data.seq_length": 24}
    run = new_run("classify", rows, model=model_of(family), **settings).finish()
    assert "texts were cut to the 24 tokens" in capsys.readouterr().out
    theirs = their_logits(run.model, [row["text"] for row in rows], [row["second"] for row in rows]).softmax(1)
    torch.testing.assert_close(
        probabilities(predict(run.output, run.settings["data.train"])), theirs, atol=1e-5, rtol=0
    )


def test_a_model_of_one_token_type_takes_pairs_from_a_tokenizer_with_two(new_run, model_of):
    rows, model = [row | {"second": "ba"} for row in labelled(90)], model_of("Bert", type_vocab_size=1)
    run = new_run("classify", rows, model=model, **{"data.pair_column": "second"}).finish()
    assert 0 < run.values("valid_loss")[-1] < 2


def test_several_labels_are_learned(new_run, tmp_path, capsys):
    draw = random.Random(0)
    topics = [sorted(draw.sample(sorted(TOPICS), draw.randint(1, 2))) for _ in range(200)]
    rows = [
        {"text": " ".join(draw.choice(TOPICS[one][:2]) for one in some), "labels": "|".join(some)} for some in topics
    ]
    run = new_run("classify", rows, suffix=".csv", **LEARNS).finish()
    file = write(tmp_path / "test.jsonl", [row | {"labels": some} for row, some in zip(rows, topics, strict=True)])
    ours, scores = predict(run.output, file), evaluate(capsys, run.output, file)
    right = [one["labels"] == some for one, some in zip(ours, topics, strict=True)]
    assert 0.8 < scores["accuracy"] == pytest.approx(sum(right) / len(right))
    flags = torch.tensor([[one in some for one in sorted(TOPICS)] for some in topics]).float()
    expected = F.binary_cross_entropy_with_logits(their_logits(run.model, [row["text"] for row in rows]), flags)
    assert scores["loss"] == pytest.approx(expected.item(), abs=1e-5)
    theirs = transformers.pipeline("text-classification", str(run.model), device="cpu", top_k=None)(rows[0]["text"])
    assert ours[0]["probabilities"] == pytest.approx({one["label"]: one["score"] for one in theirs[0]}, abs=1e-5)


def test_a_number_for_a_pair_is_learned_and_loads_in_cross_encoder(new_run):
    from sentence_transformers import CrossEncoder

    values = {"sport": -1.5, "news": 0.25, "art": 2}
    rows = [{"text": "ra ri", "other": row["text"], "label": values[row["label"]]} for row in labelled(150)]
    run = new_run("classify", rows, **LEARNS, **{"data.pair_column": "other"}).finish()
    assert max(run.values("valid_pearson")) > 0.9
    theirs = CrossEncoder(str(run.model), device="cpu").predict([(row["text"], row["other"]) for row in rows])
    assert [one["score"] for one in predict(run.output, run.settings["data.train"])] == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize(
    ("theirs", "kept"), [(("SPORT", "art", "news"), True), (("a", "b", "c"), False), (("art", "news"), False)]
)
def test_a_head_is_kept_only_for_the_same_labels(new_run, model_of, capsys, theirs, kept):
    source, texts = model_of("Bert", "ForSequenceClassification", theirs), ["ba be", "ra ke"]
    run = new_run("classify", model=source, **{"engine.optimizer.lr": 0}).finish()
    assert ("it is kept" if kept else "it is replaced") in capsys.readouterr().out
    labels = transformers.AutoConfig.from_pretrained(run.model).id2label
    assert list(labels.values()) == (["sport", "art", "news"] if kept else ["art", "news", "sport"])
    assert torch.equal(their_logits(run.model, texts), their_logits(source, texts)) == kept


def test_a_fault_in_the_data_leaves_no_run_behind(new_run, tmp_path, capsys):
    run = new_run("classify", **{"data.valid": write(tmp_path / "valid.csv", [{"text": "ba", "label": "cats"}])})
    assert "valid.csv, line 2: the label 'cats'" in run.refusal(capsys)
    assert "needs a model" in run.refusal(capsys, **{"model.init_from": None})
    unique = new_run("classify", [{"text": word, "label": word} for word in WORDS])
    assert "no two have the same label" in unique.refusal(capsys)
    assert not run.output.exists()
