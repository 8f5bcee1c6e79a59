"""Words and their tags, from a file to tokens."""

import numpy as np
import pytest

from bert_engine.data.files import File
from bert_engine.support.errors import UserError
from bert_engine.tasks.tag.conll import read_conll
from bert_engine.tasks.tag.words import sentence_lengths
from tests.tasks.toys import WORDS, read, tagged, task_of, write

CLEAN = "ba\tB-X\nbe\tI-X\n#bi\tO\n\n#\tB-Y\nbo\tO\n"


def content_of(examples):
    return {name: (column.values.tolist(), column.offsets.tolist()) for name, column in examples.items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", CLEAN.replace("\n\n", "\n\t\n")),
        ("a.txt", "\ufeff" + CLEAN.replace("\t", "   ").replace("\n", " \r\n") + "\r\n\r\n"),
        ("a.tsv", CLEAN.rstrip()),
        ("a", "-DOCSTART- -X- -X- O\n\n" + CLEAN.replace("\t", " NN B-NP\t").replace("\n\n", "\n-DOCSTART- O\n")),
        ("a.conll", "# sent_id = 1\n# text = ba be O\n" + CLEAN.replace("\n\n", "\n\n# from the web\n")),
        ("a.conll", CLEAN.replace("bo\tO", "bo\to")),
        ("a.jsonl", '{"words":["ba","be","#bi"],"tags":["B-X","I-X","O"]}\n{"words":["#","bo"],"tags":["B-Y","O"]}'),
        ("a.csv", "text,labels\nba be #bi,B-X I-X O\n# bo,B-Y O\n"),
        ("a.tsv", "tokens\tner_tags\n['ba' 'be' '#bi']\t['B-X', 'I-X', 'O']\n['#', 'bo']\t[B-Y, O]\n"),
    ],
)
def test_a_file_in_another_form_gives_the_examples_of_the_clean_one(bert, tmp_path, name, content):
    task = task_of("tag", bert)
    clean = read(task, tmp_path / "clean.conll", CLEAN)
    assert (clean["targets"].values.tolist(), clean["targets"].lengths.tolist()) == ([1, 2, 0, 3, 0], [3, 2])
    assert content_of(read(task_of("tag", bert), tmp_path / name, content)) == content_of(clean)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "ba B-X\nbe\nbi O\n", "line 2: 'be' does not have the 2 columns"),
        ("a.conll", "ba B-X\n\nbe\n", "line 3: 'be' has no tag"),
        ("a.conll", "ba NN B-NP B-X\nbe NN I-NP\nbi NN O O\n", "line 2: .* the 4 columns"),
        ("a.conll", "ba B-X\nbe 0\n", "line 2: the tag '0' is neither O nor"),
        ("a.conll", "B-X ba\nO be\n", "line 1: the tag 'ba' is neither O nor"),
        ("a.conll", "ba O\nbe O\n", "has no tag but O"),
        ("a.csv", "words,tags\n" + "ba,B-X\n" * 30, "every sentence has one word"),
        (
            "a.jsonl",
            '{"tokens": ["ba"], "tags": ["O"]}\n{"tokens": ["ba", "be"], "tags": ["O"]}',
            "line 2: .*2 words and 1",
        ),
        ("a.jsonl", '{"tokens": ["ba", "be"], "ner_tags": [0, 1]}', r"line 1: the tags are numbers.*task\.labels"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(bert, tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(task_of("tag", bert), tmp_path / name, content)


@pytest.mark.parametrize(
    ("content", "quoting", "words"),
    [
        ('""""\tO\n"1,000"\tO\n\t\n"a""b"\tO\n', "auto", ['"', "1,000", 'a"b']),
        ('""""\tO\n1,000\tO\n";"\tO\n', "auto", ['"', "1,000", ";"]),
        ('"ba"\t"O"\n""\t""\n""""\t"O"\n', "auto", ["ba", '"']),
        ('","\tO\n"\tO\n', "auto", ['","', '"']),
        ('"ba"\tO\n', "auto", ['"ba"']),
        ('" O\n"," O\n', "auto", ['"', '","']),
        ('","\tO\n', "none", ['","']),
        ('"ba"\tO\n', "double", ["ba"]),
    ],
)
def test_only_the_quotes_that_a_spreadsheet_added_are_taken_off(tmp_path, content, quoting, words):
    (tmp_path / "a.txt").write_text(content)
    found = [word[1:] for sentence in read_conll(File(tmp_path / "a.txt"), quoting) for word in sentence]
    assert found == [(word, "O") for word in words]


def test_numbers_take_the_given_names_and_other_tags_need_no_scheme(bert, tmp_path):
    named = task_of("tag", bert, **{"task.labels": ["B-X", "O"]})
    assert read(named, tmp_path / "a.jsonl", '{"tokens": ["ba", "be"], "tags": [1, 0]}')["targets"].values.tolist() == [
        1,
        0,
    ]
    plain = task_of("tag", bert, **{"task.entities": False})
    read(plain, tmp_path / "a.conll", "ba NOUN\nbe VERB\n")
    assert plain.describe() == "2 tags, for NOUN, VERB"


def test_validation_may_have_another_role_of_a_kind_but_no_other_kind(bert, tmp_path):
    task = task_of("tag", bert)
    read(task, tmp_path / "train.conll", "ba B-X\nbe O\n")
    assert read(task, tmp_path / "valid.conll", "ba B-X\nbe I-X\n").count == 1
    with pytest.raises(UserError, match=r"valid\.conll, line 2: the label 'B-Z'"):
        read(task, tmp_path / "valid.conll", "ba B-X\nbe B-Z\n")


def test_a_word_without_a_token_or_with_a_space_shifts_no_tag(bert, tmp_path):
    task = task_of("tag", bert)
    examples = read(task, tmp_path / "a.conll", "ba\tO\n\u200b\tB-X\n\u00a0\tO\nbe bi\tB-Y\nboda\tB-X\n")
    batch = task.pack_for_loss(examples, task.pack(examples, range(examples.count)).shape)
    assert task.framer.tokenizer.decode(batch["input_ids"]) == "[CLS] ba be bi boda [SEP]"
    assert batch["targets"].tolist() == [-100, 0, 2, -100, 1, -100, -100]


@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta"])
def test_words_get_the_tokens_that_they_have_in_running_text(model_of, tmp_path, family):
    task, rows = task_of("tag", model_of(family)), tagged(10)
    examples = read(task, write(tmp_path / "a.conll", rows))
    for index, row in enumerate(rows):
        theirs = task.framer.tokenizer.transformers(" ".join(row["tokens"]))
        assert examples["ids"][index].tolist() == theirs["input_ids"]
        assert examples["places"][index].tolist() == [theirs.word_to_tokens(w).start for w in range(len(row["tokens"]))]


def test_a_long_sentence_is_split_between_words_and_loses_none(bert, tmp_path):
    words = [*(word * (1 + index % 3) for index, word in enumerate(WORDS)), "ba" * 30, "be"]
    rows = [{"tokens": some, "ner_tags": ["B-X"] * len(some)} for some in (["bi"], words, ["bo", "ba"])]
    task = task_of("tag", bert, **{"data.seq_length": 12})
    examples = read(task, write(tmp_path / "a.jsonl", rows))
    assert examples["lengths"].values.max() == 12 and sentence_lengths(examples).tolist() == [1, len(words), 2]
    places = examples["places"]
    firsts = examples["ids"].values[places.values + np.repeat(examples["ids"].offsets[:-1], places.lengths)]
    assert task.framer.tokenizer.decode(firsts).split() == ["bi", *(word[:2] for word in words), "bo", "ba"]
