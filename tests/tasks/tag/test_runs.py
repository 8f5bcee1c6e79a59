"""Runs that tag, beside transformers on their model/."""

import pytest
import torch
import transformers

from tests.tasks.toys import WORDS, evaluate, predict, tagged, write

NAMES = ("O", "B-art", "I-art", "B-sport", "I-sport")


def their_tags(folder, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, found = transformers.AutoModelForTokenClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    inputs = tokenizer([" ".join(row["tokens"]) for row in rows], padding=True, return_tensors="pt")
    with torch.no_grad():
        ids = model(**inputs).logits.argmax(-1).tolist()
    return [
        [model.config.id2label[ids[at][inputs.word_to_tokens(at, word).start]] for word in range(len(row["tokens"]))]
        for at, row in enumerate(rows)
    ]


@pytest.mark.parametrize("family", ["Bert", "Roberta", "ModernBert"])
def test_tags_are_learned_and_scored_as_seqeval_scores_transformers(new_run, model_of, tmp_path, capsys, family):
    from seqeval import metrics

    run = new_run("tag", tagged(120), model=model_of(family), suffix=".conll", **{"train.epochs": 8}).finish()
    assert "Weakest entity types" in capsys.readouterr().out
    test = tagged(40, seed=1)
    for row in test[::5]:
        row["ner_tags"][0] = "B-art"
    file, actual, guessed = (
        write(tmp_path / "t.txt.conll", test),
        [r["ner_tags"] for r in test],
        their_tags(run.model, test),
    )
    scores = evaluate(capsys, run.output, file)
    assert 0.6 < scores["f1"] < 1
    for name in ("precision", "recall", "f1"):
        assert scores[name] == pytest.approx(getattr(metrics, f"{name}_score")(actual, guessed))
    assert [answer["tags"] for answer in predict(run.output, file)] == guessed


def test_bioes_is_learned_in_windows_and_every_word_is_scored(new_run, tmp_path, capsys):
    rows = tagged(120)
    for tags in (row["ner_tags"] for row in rows):
        tags[:] = [
            tag if tag == "O" or after[0] == "I" else {"B": "S", "I": "E"}[tag[0]] + tag[1:]
            for tag, after in zip(tags, [*tags[1:], "O"], strict=True)
        ]
    whole = [{key: [item for row in rows for item in row[key]] for key in rows[0]}]
    run = new_run("tag", whole, **{"train.epochs": 12, "train.batch_size": 8, "data.seq_length": 32}).finish()
    scores, (answer,) = (
        evaluate(capsys, run.output, run.settings["data.train"]),
        predict(run.output, run.settings["data.train"]),
    )
    right = [one == other for one, other in zip(answer["tags"], whole[0]["ner_tags"], strict=True)]
    assert 0.8 < scores["accuracy"] == pytest.approx(sum(right) / len(right))
    assert {tag[0] for tag in answer["tags"]} >= set("BEO") and scores["f1"] > 0.5


def test_entities_of_running_text_have_the_spans_of_the_pipeline(model_of, tmp_path):
    model = model_of("Bert", "ForTokenClassification", NAMES)
    texts = ["  Babe,  KA 😀 ri\tnoma.", "", "le mi: fo gi\nda pa re", "\u200b"]
    ours = predict(model, write(tmp_path / "texts.csv", [{"text": text} for text in texts]))
    theirs = transformers.pipeline("ner", str(model), aggregation_strategy="first", device="cpu")
    assert sum(len(answer["entities"]) for answer in ours) > 3
    for text, answer in zip(texts, ours, strict=True):
        expected = (
            [
                (one["entity_group"], one["start"], one["end"], pytest.approx(one["score"], abs=1e-5))
                for one in theirs(text)
            ]
            if len(text) > 1
            else []
        )
        assert [(one["label"], one["start"], one["end"], one["score"]) for one in answer["entities"]] == expected
        assert all(one["text"] == text[one["start"] : one["end"]] for one in answer["entities"])


@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta"])
def test_a_span_is_a_word_without_its_space_or_comma_however_long_the_text(model_of, tmp_path, family):
    model, words = model_of(family, "ForTokenClassification", ("B-X", "S-X")), ["babe", ",", "ka", "ri", "."] * 30
    (tmp_path / "texts.txt").write_text("babe, ka  ri. " * 30 + "\n")
    (answer,) = predict(model, tmp_path / "texts.txt")
    assert [one["text"] for one in answer["entities"]] == words


def test_a_label_outside_the_scheme_gives_the_entities_of_the_pipeline(model_of, tmp_path):
    model = model_of("Bert", "ForTokenClassification", ("[PAD]", "O", "B-art", "I-art"))
    texts = [" ".join(WORDS[start::2]) for start in (0, 1)]
    ours = predict(model, write(tmp_path / "texts.csv", [{"text": text} for text in texts]))
    theirs = transformers.pipeline("ner", str(model), aggregation_strategy="first", device="cpu")(texts)
    found = [[(one["label"], one["start"], one["end"]) for one in answer["entities"]] for answer in ours]
    assert found == [[(one["entity_group"], one["start"], one["end"]) for one in some] for some in theirs]
    assert {label for some in found for label, _, _ in some} == {"[PAD]", "art"}
