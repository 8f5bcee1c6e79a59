"""Splits, several sources, and what a user is told of them."""

import functools
import re

import numpy as np
import pytest
import torch

from bert_engine.data.batches import Batches, validation_batches
from bert_engine.data.batches.mixture import deal
from bert_engine.data.config import DataConfig
from bert_engine.data.corpus import prepare_corpus
from bert_engine.support.errors import UserError
from bert_engine.support.validation import validate
from tests.data.samples import stored_texts, write, write_records

SPLITS = ["train", "validation", "test"]
SIZES = [("ba", 100), ("ko", 2)]  # The word of each source, and its documents.


def splits():
    datasets = pytest.importorskip("datasets")
    return datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [f"for {name}"]}) for name in SPLITS})


def as_shards(folder):
    for name, data in splits().items():
        data.to_parquet(folder / "data" / f"{name}-00000-of-00001.parquet")
    return folder


def as_folders(folder):
    for name in SPLITS:
        write(folder / name / "a.txt", [f"for {name}"])
    return folder


def as_saved(folder):
    splits().save_to_disk(folder)
    return folder


@pytest.mark.parametrize("form", [as_shards, as_folders, as_saved, lambda _: splits(), "by name"])
def test_a_data_set_gives_its_train_split_and_validates_on_its_own(prepare, tmp_path, monkeypatch, form):
    datasets = pytest.importorskip("datasets")
    if form == "by name":
        load, local = datasets.load_dataset, {"someone/text": str(as_shards(tmp_path / "hub"))}
        monkeypatch.setattr(
            datasets, "load_dataset", lambda name, *rest, **keys: load(local[name], *rest, cache_dir=tmp_path, **keys)
        )
    source, lines = "someone/text" if form == "by name" else form(tmp_path / "text"), []
    corpus = prepare(source, valid=None, report=lines.append)
    assert (stored_texts(corpus), stored_texts(corpus, "valid")) == (["for train"], ["for validation"])
    [passed_over] = [line.replace(str(tmp_path), "") for line in lines if line.startswith("Passed over")]
    assert "test" in passed_over
    assert stored_texts(prepare(source, valid=source), "valid") == ["for validation"]


def test_a_split_that_is_named_is_read(prepare, tmp_path):
    assert stored_texts(prepare(f"{as_shards(tmp_path / 'text')}/data/test-*")) == ["for test"]
    assert len(stored_texts(prepare([as_folders(tmp_path / "other") / name for name in SPLITS]))) == 3


def test_articles_on_trains_and_tests_are_no_splits(prepare, tmp_path):
    names = ["bus", "car", "test", "train", "tram"]
    for name in names:
        write(tmp_path / "text" / f"{name}.txt", [name])
    assert stored_texts(prepare(tmp_path / "text")) == names


def test_tables_are_splits_however_many_files_lie_beside_them(prepare, tmp_path):
    for name in "abc":
        write(tmp_path / "text" / f"{name}.txt", [name])
    for name in ("train", "test"):
        write_records(tmp_path / "text" / f"{name}.jsonl", [name])
    assert stored_texts(prepare(tmp_path / "text")) == ["a", "b", "c", "train"]


def test_source_code_has_no_splits(prepare, tmp_path):
    names = ["eval.py", "test/a.py", "train.py"]
    for name in names:
        write(tmp_path / "code" / name, [name])
    assert stored_texts(prepare(tmp_path / "code", documents="files")) == [f"{name}\n" for name in names]


def test_prepare_lists_all_that_is_passed_over(tmp_path, tokenizer_files):
    others = [write(tmp_path / "text" / f"{n}.html", ["ko"]) for n in range(40)]
    write(tmp_path / "text" / "a.txt", ["ba ko", "mi tu"])
    config = DataConfig(train=tmp_path / "text", tokenizer=str(tokenizer_files["wordpiece"]))
    run, prepared = [], []
    prepare_corpus(config, tmp_path / "run", report=run.append)
    prepare_corpus(config, tmp_path / "run", report=prepared.append, show_sample=True)
    assert run[1].endswith("and 10 more, which `bert-engine prepare` lists")
    assert all(str(path) in prepared[1] for path in others)


def test_folders_are_read_whatever_they_are_called_and_the_rest_is_listed(prepare, tmp_path):
    for name in ("Changelog/a.txt", "License/a.txt", ".git/HEAD"):
        write(tmp_path / "text" / name, [name])
    (tmp_path / "text" / "loop.txt").symlink_to("loop.txt")
    for source in (tmp_path / "text", f"{tmp_path}/text/*"):
        lines = []
        assert stored_texts(prepare(source, report=lines.append)) == ["Changelog/a.txt", "License/a.txt"]
        assert any(line.startswith("Passed over") and "loop.txt" in line for line in lines)


def test_files_can_be_kept_whole_with_their_blanks(prepare, tmp_path):
    files = {"a.py": "  def f():  \n\n\treturn 1\n\n", "b.json": '{"name": 1}\n', "c.rs": "x \n\n    y\n" * 3000}
    (tmp_path / "code").mkdir()
    for name, text in files.items():
        (tmp_path / "code" / name).write_text(text)
    (tmp_path / "code" / "logo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\r")
    assert stored_texts(prepare(tmp_path / "code", documents="files")) == list(files.values())


def test_each_source_is_described_and_escape_codes_are_spelled_out(tmp_path, tokenizer_files):
    paths = [write(tmp_path / "a\x1b[2J.txt", ["ba \x1b]0;title\x07 ko"]), write(tmp_path / "b.txt", ["mi", "tu"])]
    config = DataConfig(
        train=paths, valid=write(tmp_path / "c.txt", ["se"]), tokenizer=str(tokenizer_files["byte_level"])
    )
    for _ in ("tokenizing", "reusing"):
        lines = []
        corpus = prepare_corpus(config, tmp_path / "run", report=lines.append, show_sample=True)
        assert all(line.isprintable() for line in lines)
        tokens = corpus.train.sections[1].tokens
        assert f"  {paths[1]}: 2 documents, {tokens} tokens, 0.00% of the characters lost" in lines
        assert lines[-2].endswith(r"a\x1b[2J.txt, decoded: <s>ba \x1b]0;title\x07 ko</s>")
    with pytest.raises(UserError) as caught:
        prepare_corpus(DataConfig(train=tmp_path / "none\x1b[2J"), tmp_path / "run")
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("ba " * 200 + "ж" * 400, f'50% of the characters .* "{"ж" * 40}"'),
        ("ba\u0e48 ko\u0e49", '33% of the characters .* "ba\u0e48"'),
        ("ba ko mi [UNK]", None),
    ],
)
def test_the_warning_goes_by_the_characters_that_are_lost(prepare, tmp_path, tokenizer_files, text, warning):
    lines, valid = [], write(tmp_path / "b.txt", ["ba"])
    path = write(tmp_path / "a.txt", [text])
    prepare(path, valid=valid, tokenizer=str(tokenizer_files["wordpiece"]), report=lines.append)
    assert re.match(f"Warning: {warning}", lines[-1]) if warning else "Warning" not in "".join(lines)


@pytest.mark.parametrize("weights", [[3, 1], [0.2, 0, 0.5, 0.3], [1, 999]])
def test_any_stretch_of_rows_has_the_shares_and_each_source_counts_its_own(weights):
    for first in (0, 10**11):
        for source, rows, own in deal(first + np.arange(2000), weights):
            assert abs(len(rows) - 2000 * weights[source] / sum(weights)) <= len(weights)
            assert (np.diff(own) == 1).all() and (first or own[0] == 0)


@pytest.mark.parametrize("next_sentence", [False, True])
def test_weights_give_each_source_its_share_of_the_rows(prepare, tmp_path, tokenizer_files, next_sentence):
    paths = [write(tmp_path / f"{word}.txt", [f"{word} " * (n + 9) for n in range(size)]) for word, size in SIZES]
    corpus = prepare(paths, weights=[1, 3], tokenizer=str(tokenizer_files["wordpiece"]))
    config = DataConfig(train=paths, weights=[1, 3], seq_length=16)
    made = [Batches(corpus.train, corpus.tokenizer, config, batch_size=32, seed=1, next_sentence=next_sentence)]
    made.append(Batches(corpus.train, corpus.tokenizer, config, batch_size=32, seed=1, next_sentence=next_sentence))
    rows = made[0]._cutter.cut(77 * 32 + np.arange(32)).ids
    ba, ko = ((rows == corpus.tokenizer.ids(word)[0]).any(axis=1) for word, _ in SIZES)
    assert (ba.sum(), ko.sum()) == (8, 24)
    assert torch.equal(made[0].batch(77)["input_ids"][-80:], made[1].batch(77, range(27, 32))["input_ids"])
    assert validation_batches(corpus.valid, corpus.tokenizer, config).batch(0).real_tokens


def test_weights_that_cannot_be_met_are_refused(prepare, tmp_path):
    for weights, message in [
        ([1], "one number for each of the 2 entries"),
        ([1, -1], "0 or more"),
        ([0, 0], "not all"),
    ]:
        with pytest.raises(UserError, match=message):
            validate(DataConfig, {"train": ["a", "b"], "weights": weights})
    with pytest.raises(UserError, match=r"gives .*b.txt a share of the rows, but it has no text"):
        prepare([write(tmp_path / "a.txt", ["ba"]), write(tmp_path / "b.txt", [""])], weights=[1, 1])


@pytest.mark.parametrize(
    ("split", "texts"), [("train[:2]", "ab"), ("train[50%:]+test.en", "cde"), ("test.en", "e"), ("dev-x", "f")]
)
def test_a_split_on_the_hub_may_be_sliced_and_have_any_name(prepare, tmp_path, monkeypatch, split, texts):
    datasets = pytest.importorskip("datasets")
    names = {"train": "abcd", "test.en": "e", "dev_x": "f"}
    files = {name: str(write_records(tmp_path / f"{name}.jsonl", list(rows))) for name, rows in names.items()}
    load = functools.partial(datasets.load_dataset, "json", data_files=files, cache_dir=tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: load(split=split.replace("-", "_")))
    assert stored_texts(prepare(f"someone/text::{split}")) == list(texts)
