"""Words and their tags, from a file to tokens."""

import numpy as np
import pytest

from bert_engine.data.files import File
from bert_engine.support.errors import UserError
from bert_engine.tasks.tag.conll import read_blocks
from bert_engine.tasks.tag.entities import find_entities
from bert_engine.tasks.tag.windows import sentence_lengths
from tests.tasks.toys import WORDS, read, remedies, said, tagged, task_of, write

CLEAN = "ba\tB-X\nbe\tI-X\n#bi\tO\n\n#\tB-Y\nbo\tO\n"


def content_of(examples):
    return {
        name: (column.values.tolist(), column.offsets.tolist()) for name, column in examples.without("origin").items()
    }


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
        ("a.conll", "B-X ba\nI-X be\nO #bi\n\nB-Y #\nO bo\n"),
        ("a.conll", "en:ba B-X\nen:be I-X\nen:#bi O\n\nde:# B-Y\nde:bo O\n"),
        ("a.tsv", "#\tnews\t[2020]\n1\tba\tB-X\tO\n2\tbe\tI-X\tO\n3\t#bi\tO\tO\n\n#\tweb\n1\t#\tB-Y\tO\n2\tbo\tO\tO\n"),
        ("a.iob2", "1-2 babe _\n1 ba B-X\n2 be I-X\n3 #bi O\n\n# newdoc\n1 # B-Y\n2 bo O\n"),
        ("a.conll", "doc 0 ba B-X\ndoc 1 be I-X\ndoc 2 #bi O\n\nnext 0 # B-Y\nnext 1 bo O\n"),
        ("a.tsv", "word\ttag\n" + CLEAN),
        ("a.csv", "Sentence #,Word,POS,Tag\nS 1,ba,N,B-X\n,be,N,I-X\n,#bi,N,O\nS 2,#,N,B-Y\n,bo,N,O\n"),
        ("a.tsv", "sentence_id\twords\tlabels\n0\tba\tB-X\n0\tbe\tI-X\n0\t#bi\tO\n1\t#\tB-Y\n1\tbo\tO\n"),
        ("a.csv", "token,tag\n" + CLEAN.replace("\t", ",").replace("\n\n", "\n,\n")),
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
        ("a.conll", "ba O\nbe O\n", "has no tag but O"),
        ("a.csv", "words,tags\n" + "ba,B-X\n" * 30, r"one word a row.*data\.sentence_column"),
        ("a.conll", "ba B-X\n\n" * 30, "every sentence has one word"),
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
    found = [tuple(row) for block in read_blocks(File(tmp_path / "a.txt"), quoting) for row in block.rows]
    assert found == [(word, "O") for word in words]


@pytest.mark.parametrize(
    ("name", "content", "offer", "key", "kinds"),
    [
        ("a.tsv", "1\tba\tB-X\tB-Y\n2\tbe\tO\tO\n", r"3 \(B-X, O\), 4 \(B-Y, O\)", "4", ["Y"]),
        (
            "a.conllu",
            "1\tba\tb\tNOUN\t_\t_\t2\tobj\t_\t_\n2\tbe\te\tVERB\t_\t_\t0\troot\t_\t_\n",
            "4 or upos",
            "upos",
            ["NOUN", "VERB"],
        ),
    ],
)
def test_where_several_columns_may_be_the_tags_the_user_names_one(bert, tmp_path, name, content, offer, key, kinds):
    with pytest.raises(UserError, match=rf"data\.label_column to one of .*{offer}") as question:
        read(task_of("tag", bert), tmp_path / name, content)
    task = task_of("tag", bert, **{"data.label_column": key}, **next(iter(remedies(question.value)), {}))
    assert task.tokenizer.decode(read(task, tmp_path / name)["ids"][0]) == "[CLS] ba be [SEP]"
    assert task.scheme.kinds == kinds and "using 2" in said(task)
    with pytest.raises(UserError, match=r"has no column '12'; set data\.text_column to one of 1"):
        read(task_of("tag", bert, **{"data.text_column": 12}), tmp_path / name)


def test_bmes_is_a_scheme_and_a_word_without_spaces_is_tagged_by_its_characters(bert, tmp_path):
    for content, tags in (("山 B-X\n水 M-X\n田 E-X\n人 O\n", "B-X M-X E-X O"), ("山水田 S-X\n人 O\n", "B-X I-X E-X O")):
        task = task_of("tag", bert)
        targets = read(task, tmp_path / "a.conll", content)["targets"].values
        assert [task.scheme.names[one] for one in targets] == tags.split()
        assert find_entities(task.scheme.read(targets)) == [("X", 0, 3)]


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


def test_each_word_of_a_long_sentence_has_context_on_both_sides(bert, tmp_path):
    task = task_of("tag", bert, **{"data.seq_length": 18})
    examples = read(task, write(tmp_path / "a.jsonl", [{"tokens": WORDS, "ner_tags": ["B-X"] * len(WORDS)}]))
    places, count = examples["places"], len(WORDS)
    before, after = places.values - 1, examples["ids"].lengths[places.owners] - 2 - places.values
    assert (before >= np.minimum(np.arange(count), 4)).all() and (after >= np.minimum(np.arange(count)[::-1], 4)).all()


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("a.conll", "", " O"),
        ("a.jsonl", '{"label": [[0, 2, "X"]], "text": "', '"}'),
        ("a.jsonl", '{"tags": "O", "words": "', '"}'),
    ],
)
def test_a_huge_text_is_refused_by_its_line(bert, tmp_path, name, start, end):
    with pytest.raises(UserError, match=rf"{name}, line 1: a (text to tag|line of CoNLL) may have"):
        read(task_of("tag", bert), tmp_path / name, start + "ba " * 2_000_000 + end)
