import errno
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from bert_engine.data.config import DataConfig
from bert_engine.data.corpus import prepare_corpus
from bert_engine.data.store import split
from bert_engine.support.errors import UserError
from tests.data.samples import prose, stored_ids, stored_texts, write


@pytest.fixture
def text(tmp_path):
    return write(tmp_path / "text" / "a.txt", prose(100))


def zero_out(path):
    path.write_bytes(bytes(path.stat().st_size))


def tokenized(prepare, *args, **settings):
    """Whether preparing this had to tokenize."""
    lines = []
    prepare(*args, report=lines.append, **settings)
    return any(line.startswith("Tokenizing") for line in lines)


def test_text_is_tokenized_once_wherever_it_lies(prepare, text, tmp_path):
    assert tokenized(prepare, text)
    assert not tokenized(prepare, text, seq_length=16, mask_ratio=0.4)
    assert not tokenized(prepare, text.rename(tmp_path / "moved.txt"))


def test_text_that_was_not_touched_is_not_read_again(prepare, text, monkeypatch):
    prepare(text)
    monkeypatch.setattr("bert_engine.data.fingerprints._hash", lambda path: pytest.fail(f"{path} was read"))
    assert prepare(text).train.documents == 100


def test_changed_text_is_tokenized_by_a_new_run_and_refused_by_a_resumed_one(prepare, text):
    before, status = prepare(text), text.stat()
    text.write_text(text.read_text().replace("ba", "zu", 1))
    os.utime(text, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(UserError, match=r"the text of data.train or data.valid has changed"):
        prepare(text, resuming=before.fingerprints)
    assert tokenized(prepare, text)
    assert "zu" in "".join(stored_texts(prepare(text)))


def test_a_changed_tokenizer_is_used_by_a_new_run_and_refused_by_a_resumed_one(prepare, text, tokenizer_files):
    before, other = prepare(text), str(tokenizer_files["wordpiece"])
    with pytest.raises(UserError, match=r"the tokenizer .* has changed"):
        prepare(text, tokenizer=other, resuming=before.fingerprints)
    assert tokenized(prepare, text, tokenizer=other)


def test_a_resumed_run_accepts_moved_text_a_moved_tokenizer_and_a_lost_cache(prepare, text, tmp_path):
    before = prepare(text, tokenizer=None, valid=None, vocab_size=60)
    before.tokenizer.save(tmp_path / "saved")
    moved = shutil.move(text.parent, tmp_path / "elsewhere")
    for number, tokenizer in enumerate([None, str(tmp_path / "saved")]):
        settings = {"tokenizer": tokenizer, "valid": None, "vocab_size": 60, "cache": tmp_path / f"cache{number}"}
        assert stored_ids(prepare(moved, resuming=before.fingerprints, **settings).train) == stored_ids(before.train)


@pytest.mark.parametrize("name", ["tokens.bin", "offsets.bin", "store.json"])
def test_a_damaged_store_is_made_again(prepare, text, tmp_path, name):
    prepare(text)
    os.truncate(next(tmp_path.glob(f"run/cache/tokens-*/train/{name}")), 10)
    assert stored_texts(prepare(text)) == prose(100)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", ["train/tokens.bin", "train/offsets.bin", "valid/counts.bin", "train/store.json"])
def test_changed_bytes_in_a_store_are_found(prepare, text, tmp_path, monkeypatch, name, large):
    monkeypatch.setattr("bert_engine.data.store.tokens.ALWAYS_CHECKED_BYTES", 0 if large else 1 << 30)
    prepare(text)
    path = next(tmp_path.glob(f"run/cache/tokens-*/{name}"))
    content, status = path.read_bytes(), path.stat()
    swapped = content[:8] + content[16:24] + content[8:16] + content[24:]
    time.sleep(0.02)  # One tick of the file system's clock.
    path.write_bytes(content.replace(b'"short_document": ', b'"short_document": 1') if "json" in name else swapped)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tokenized(prepare, text) and path.read_bytes() == content


def test_a_large_store_that_was_not_touched_is_not_read_through(prepare, text, monkeypatch):
    monkeypatch.setattr("bert_engine.data.store.tokens.ALWAYS_CHECKED_BYTES", 0)
    prepare(text)
    monkeypatch.setattr("bert_engine.data.store.tokens.checksum", lambda path: pytest.fail(f"{path} was read"))
    assert not tokenized(prepare, text)


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 64), zero_out])
def test_tokenizing_starts_again_where_its_partial_files_are_damaged(
    prepare, text, tmp_path, monkeypatch, name, damage
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(split, "write_stores", Mock(side_effect=KeyboardInterrupt))
        prepare(text)
    damage(next(tmp_path.glob(f"run/cache/tokens-*/spool/train/{name}")))
    assert stored_texts(prepare(text)) == prose(100)


def test_of_several_at_once_only_one_does_the_work(prepare, text):
    lines = []
    with ThreadPoolExecutor(3) as pool:
        corpora = list(pool.map(lambda _: prepare(text, tokenizer=None, valid=None, report=lines.append), range(3)))
    assert len({corpus.fingerprints for corpus in corpora}) == 1
    assert Counter(line[:10] for line in lines if line[:10] in ("Tokenizing", "Training a")) == {
        "Tokenizing": 1,
        "Training a": 1,
    }


KILLED = """
import itertools, os, signal, sys
from pathlib import Path
from bert_engine.data import config, corpus
from bert_engine.data.store import spool, tokenizing

tokenizing.BATCH_CHARS, spool.COMMIT_SECONDS = 1, 0
commits, write_json = itertools.count(), spool.write_json
spool.write_json = lambda *args: write_json(*args) if next(commits) < 43 else os.kill(os.getpid(), signal.SIGKILL)
train, tokenizer, output = sys.argv[1:]
corpus.prepare_corpus(config.DataConfig(train=train, tokenizer=tokenizer), Path(output))
"""


def test_tokenizing_goes_on_where_it_was_killed(prepare, tmp_path, tokenizer_files):
    documents = [*prose(40), " ".join(prose(200, seed=1)), *prose(40, seed=2)]  # The kill falls within the long one.
    text = write(tmp_path / "a.txt", documents)
    killed = subprocess.run([sys.executable, "-c", KILLED, text, tokenizer_files["byte_level"], tmp_path / "run"])
    assert killed.returncode == -signal.SIGKILL
    lines = []
    resumed, unbroken = prepare(text, valid=None, report=lines.append), prepare(text, valid=None, cache=tmp_path / "c")
    assert any("going on after 40 documents" in line for line in lines)
    assert stored_ids(resumed.train) == stored_ids(unbroken.train)
    assert sorted(stored_texts(resumed) + stored_texts(resumed, "valid")) == sorted(documents)
    assert not list(tmp_path.glob("run/cache/*/spool"))


def test_a_full_disk_gets_a_message_and_the_next_try_works(prepare, text, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left .* data.cache"):
        patch.setattr("bert_engine.data.store.tokens.sync", full)
        prepare(text)
    assert stored_texts(prepare(text)) == prose(100)


def test_a_bounded_sample_of_whole_documents_is_held_out_with_all_its_copies(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("bert_engine.data.store.spool._BLOCK_DOCUMENTS", 50)
    monkeypatch.setattr("bert_engine.data.store.spool._BLOCK_TOKENS", 999)
    monkeypatch.setattr(split, "_CANDIDATES", 40)
    documents = prose(300) * 2
    text = write(tmp_path / "a.txt", documents)
    corpus = prepare(text, valid=None)
    train, valid = stored_texts(corpus), stored_texts(corpus, "valid")
    assert sorted(train + valid) == sorted(documents) and not set(train) & set(valid)
    assert 0.05 <= corpus.valid.tokens / (corpus.train.tokens + corpus.valid.tokens) < 0.06

    reordered = prepare(write(tmp_path / "b.txt", documents[::-1]), valid=None)
    assert set(stored_texts(reordered, "valid")) == set(valid)
    monkeypatch.setattr(split, "MAX_HELD_OUT_TOKENS", 1000)
    assert 1000 <= prepare(text, valid=None, cache=tmp_path / "bounded").valid.tokens <= 2000


@pytest.mark.parametrize("copies", [1, 7])
def test_of_a_single_document_the_end_is_held_out(prepare, tmp_path, copies):
    [document] = prose(1, sentences=(50, 50))
    corpus = prepare(write(tmp_path / "a.txt", [document] * copies), valid=None)
    halves = zip(stored_texts(corpus), stored_texts(corpus, "valid"), strict=True)
    assert [start + end for start, end in halves] == [document] * copies
    assert 0 < corpus.valid.tokens < corpus.train.tokens / 10


def test_validation_text_never_appears_in_training(prepare, text):
    valid = write(text.parent / "valid.txt", [*prose(100)[:3], "only here"])
    lines = []
    corpus = prepare(text.parent, valid=valid, report=lines.append)
    assert stored_texts(corpus) == prose(100)[3:] and corpus.valid.documents == 4
    assert lines[-1].endswith("copies of validation text: 3 documents")


def test_nothing_left_to_train_or_validate_on_is_an_error(prepare, text, tmp_path):
    with pytest.raises(UserError, match=r"every file of data.train is also in data.valid"):
        prepare(text, valid=text)
    with pytest.raises(UserError, match=r"all the text of data.train is also in data.valid"):
        prepare(text, valid=shutil.copy(text, tmp_path))
    with pytest.raises(UserError, match="too little text"):
        prepare(write(tmp_path / "one.txt", ["a"]), valid=None)
    with pytest.raises(UserError, match=r"data.valid is empty"):
        prepare(text, valid=write(tmp_path / "blank.txt", [" "]))
    with pytest.raises(UserError, match=r"data.train is empty"):
        prepare(tmp_path / "blank.txt", tokenizer=None)


def test_a_tokenizer_that_does_not_know_the_text_gets_a_warning(prepare, tmp_path, tokenizer_files):
    lines = []
    prepare(
        write(tmp_path / "a.txt", ["ba ko mi 語"]), tokenizer=str(tokenizer_files["wordpiece"]), report=lines.append
    )
    assert lines[-1].startswith("Warning: 14% of the characters") and '"語"' in lines[-1]


def test_progress_comes_as_plain_lines_where_there_is_no_terminal(text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("bert_engine.support.progress._SECONDS_BETWEEN_LINES", 0)
    for show in (False, True):
        prepare_corpus(DataConfig(train=text), tmp_path / str(show), show_progress=show)
        assert capsys.readouterr().err == "Tokenizing data.train:  100% of 0 MB, 0:00:00 left\n" * show


def test_a_vocabulary_above_65536_keeps_its_ids(prepare, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(5, 70_000))]
    vocab = write(tmp_path / "vocab.txt", ["\n".join(words)])
    corpus = prepare(write(tmp_path / "a.txt", ["w7 w65536 w69999"]), tokenizer=str(vocab))
    assert stored_ids(corpus.train) == [[7, 65536, 69999]]


def test_the_frequency_loss_is_that_of_guessing_by_training_counts(prepare, text):
    corpus = prepare(text, valid=None)
    counts = Counter(token for ids in stored_ids(corpus.train) for token in ids)
    total = corpus.train.tokens + corpus.tokenizer.vocab_size - 5
    losses = [-math.log((counts[token] + 1) / total) for ids in stored_ids(corpus.valid) for token in ids]
    assert corpus.frequency_loss() == pytest.approx(np.mean(losses))
    chances = np.exp(corpus.log_frequencies())
    assert chances.sum() == pytest.approx(1) and chances[corpus.tokenizer.special.cls] == chances.min()
    assert all(chances[token] == pytest.approx((count + 1) / (total + 5)) for token, count in counts.items())


def test_pythons_help_topics_are_a_corpus_without_repeats(prepare):
    corpus = prepare("pydoc_data.topics", valid=None)
    paragraphs = stored_texts(corpus) + stored_texts(corpus, "valid")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


@pytest.mark.parametrize("damage", [os.unlink, zero_out])
def test_a_damaged_vocabulary_is_trained_again(prepare, text, tmp_path, damage):
    before = prepare(text, tokenizer=None, vocab_size=60)
    damage(next(tmp_path.glob("run/cache/vocabulary-*/tokenizer.json")))
    assert prepare(text, tokenizer=None, vocab_size=60).fingerprints == before.fingerprints
