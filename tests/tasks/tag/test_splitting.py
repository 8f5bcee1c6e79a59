"""Running text is split into the words that a tagger was trained on."""

from collections import Counter

import pytest

import bert_engine
from bert_engine.tasks.tag.splitting import WordRules, rules_for_words
from tests.tasks.toys import predict, read, task_of, write


def split(rules, text):
    return " ".join(text[start:end] for start, end in rules.split(text))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("From Stoke-on-Trent, (via AT&T).", "From Stoke-on-Trent , ( via AT&T ) ."),
        ("The U.S. and St.Ives, Acme Inc. or Ives.", "The U.S. and St.Ives , Acme Inc. or Ives ."),
        ("O'Neil's 1,000 C++ fans,Ann--Bo...", "O'Neil 's 1,000 C++ fans , Ann -- Bo ..."),
        ("@ann :) #go https://a.b/c?d=1, ok", "@ann :) #go https://a.b/c?d=1 , ok"),
        ("(@_ann__bo_) x/#go_", "( @_ann__bo_ ) x / #go_"),
        ("去Oslo的路。ที่นี่ नमस्ते 👍🏽", "去 Oslo 的 路 。 ที่ นี่ नमस्ते 👍🏽"),
    ],
)
def test_marks_stay_within_a_word_and_leave_its_ends(text, words):
    assert split(WordRules(), text) == words


@pytest.mark.parametrize(
    ("trained", "words"),
    [
        ("a-b Wham! Wham! l' l'", "Oslo-based Wham! l' eau Bo 's"),
        ("Oslo - based " * 10 + "Bo's", "Oslo - based Wham ! l'eau Bo's"),
        ("a b 1", " ".join("Oslo-basedWham!l'eauBo's")),
    ],
)
def test_the_rules_follow_the_training_data(trained, words):
    assert split(rules_for_words(Counter(trained.split())), "Oslo-based Wham! l'eau Bo's") == words


@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta"])
def test_running_text_gives_the_model_just_what_its_words_do(model_of, tmp_path, family):
    words = ["ba", "(", "be-bi", ")", "山水", "bo&da", ",", "de.di", "."]
    task = task_of("tag", model_of(family))
    trained = read(task, write(tmp_path / "a.conll", [{"tokens": words, "ner_tags": ["B-X"] * len(words)}]))
    running = task.prepare([["ba  (be-bi)山水bo&da,\nde.di."]])
    assert all(running[name].values.tolist() == trained[name].values.tolist() for name in ("ids", "places"))


def test_a_copy_of_the_model_finds_whole_entities_in_running_text(new_run, model_of, tmp_path):
    places = ["ba-be", "bi.bo", "da&de", "山水田"]
    rows = [
        {"tokens": [*before, place, *after, "."], "ner_tags": [*"O" * len(before), "B-X", *"O" * len(after), "O"]}
        for place in places
        for before in (["ra"], ["人", "ri-ro"], ["ke", "ro"])
        for after in ([], ["ri"], ["人"])
    ]
    settings = {"train.epochs": 25, "train.batch_size": 8, "train.keep_best": False, "train.valid_every": 500}
    run = new_run("tag", rows, model=model_of("Roberta"), suffix=".conll", **settings).finish()
    model = bert_engine.load(run.model.rename(tmp_path / "moved"), {"engine.device": "cpu"})
    answers = model.predict([*(f"ke ro {place}." for place in places), "人ri-ro山水田."])
    assert [[one["text"] for one in answer["entities"]] for answer in answers] == [[p] for p in [*places, "山水田"]]
    assert model.predict([["ra", "山水田", "."]])[0]["tags"] == ["O", "B-X", "O"]


@pytest.mark.parametrize("text", ["ba in be sent an e-mail\n", "ba takes B-12\nbe takes B-12\n"])
def test_prose_that_ends_like_a_tag_is_no_conll(model_of, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    answers = predict(
        model_of("Bert", "ForTokenClassification", ("B-X", "S-X")), tmp_path / "a.txt", "task.splitting=text"
    )
    assert [[one["text"] for one in answer["entities"]] for answer in answers] == list(
        map(str.split, text.splitlines())
    )


def test_a_tagger_of_others_has_the_words_of_its_tokenizer_unless_a_key_joins_them(model_of):
    model = model_of("Bert", "ForTokenClassification", ("B-X", "S-X"))
    for keys, words in (
        ({}, "ba - bebi ' s . ."),
        ({"task.splitting": "text"}, "ba-bebi 's .."),
        ({"task.joiners": ["&"]}, "ba - bebi 's .."),
    ):
        answer = bert_engine.load(model, {"engine.device": "cpu", **keys}).predict("ba-bebi's..")
        assert [one["text"] for one in answer["entities"]] == words.split()
