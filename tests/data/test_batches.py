import json
import threading
from collections import Counter
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np
import pytest
import torch

from bert_engine.data.batches import IGNORED
from bert_engine.data.batches.feeding import made_ahead
from bert_engine.data.batches.randomness import permute, seed_key
from bert_engine.data.batches.steps import Batches, validation_batches
from bert_engine.data.config import DataConfig
from bert_engine.data.store.tokens import FORMAT_VERSION, TokenStore
from bert_engine.data.tokenizers.tokenizer import load_tokenizer
from tests.data.samples import WORDS, prose, stored_ids, write

RECIPES = [{}, {"whole_word_mask": True}, {"next_sentence": True}, {"whole_word_mask": True, "next_sentence": True}]


class Piece(NamedTuple):
    shown: list
    original: list
    masked: list
    positions: list
    types: list
    next_sentence: int | None


def pieces(batch):
    """The non-empty pieces of a batch, in a form that does not depend on where they lie in it."""
    counted = batch["labels"] != IGNORED
    original, masked = batch["input_ids"].clone(), torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    original[batch["masked_positions"][counted]] = batch["labels"][counted]
    masked[batch["masked_positions"][counted]] = True
    pairs = {}
    if "piece_starts" in batch:
        pairs = dict(
            islice(
                zip(batch["piece_starts"].tolist(), batch["next_sentence_labels"].tolist(), strict=True),
                batch.labelled("next_sentence_labels"),
            )
        )
    columns = [
        column.tolist()
        for column in (batch["input_ids"], original, masked, batch["position_ids"], batch["token_type_ids"])
    ]
    bounds = [(start, end) for start, end in pairwise(batch["cu_seqlens"].tolist()) if end > start]
    return [Piece(*(column[start:end] for column in columns), pairs.get(start)) for start, end in bounds]


def as_text(ids):
    """For searching one list of ids in another."""
    return "".join(map(chr, ids))


@pytest.fixture
def make(prepare, tmp_path):
    def make(documents=None, batch_size=64, seed=0, next_sentence=False, tokenizer=None, **settings):
        text = write(tmp_path / "a.txt", documents or prose(200))
        corpus = prepare(text, **({"tokenizer": tokenizer} if tokenizer else {}))
        config = DataConfig(train=text, **{"seq_length": 64} | settings)
        options = {"batch_size": batch_size, "seed": seed, "next_sentence": next_sentence}
        return corpus, Batches(corpus.train, corpus.tokenizer, config, **options)

    return make


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_is_the_same_however_it_is_cut_and_whatever_came_before(make, recipe):
    _, batches = make(**recipe)
    step = batches.rows_per_epoch // 64  # It straddles two epochs.
    whole = pieces(batches.batch(step))
    _, again = make(**recipe)
    again.batch(step + 5)
    for cuts in ([0, 32, 64], [0, 1, 8, 61, 64]):
        assert [piece for rows in pairwise(cuts) for piece in pieces(again.batch(step, range(*rows)))] == whole
    assert pieces(batches.batch(step + 1)) != whole
    assert pieces(make(seed=2**64 - 1, **recipe)[1].batch(step)) != whole


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("documents", "seq_length"), [(prose(200), 64), (prose(400, (1, 1)), 128), (["a", "ba"], 5)])
def test_rows_are_packed_pieces_of_a_fixed_shape(make, recipe, documents, seq_length):
    corpus, batches = make(documents, seq_length=seq_length, **recipe)
    special = corpus.tokenizer.special
    for step in (0, 1, 10**9):
        batch = batches.batch(step)
        assert batch.shape == batches.shape(64) and batch.shape.longest == seq_length
        bounds, lengths = batch["cu_seqlens"], batch["cu_seqlens"].diff()
        assert (
            bounds.dtype == torch.int32 and bounds[0] == 0 and bounds[-1] == len(batch["input_ids"]) == 64 * seq_length
        )
        assert (lengths[: lengths.count_nonzero()] > 0).all() and set(range(0, 64 * seq_length, seq_length)) <= set(
            bounds.tolist()
        )
        assert batch.labelled() == (batch["labels"] != IGNORED).sum()
        assert batch.real_tokens == (batch["input_ids"] != special.pad).sum()
        for piece in pieces(batch):
            assert piece.positions == list(range(len(piece.shown)))
            if set(piece.shown) != {special.pad}:
                assert (piece.shown[0], piece.shown[-1]) == (special.cls, special.sep) and len(piece.shown) > 2
                assert special.pad not in piece.shown


def test_almost_no_work_goes_to_padding(make):
    batch = make(seq_length=128)[1].batch(0)
    assert batch.real_tokens > 0.995 * batch.shape.tokens
    assert len(batch["labels"]) % 8 == 0 and batch.labelled() > 0.97 * len(batch["labels"])
    assert batch.shape.sequences <= 8 * 64


def test_an_epoch_has_every_token_once_in_pieces_of_one_document(make):
    corpus, batches = make([*prose(100), " ".join(prose(20, seed=1))], batch_size=1)
    documents = stored_ids(corpus.train)
    searchable, wanted = "\0".join(map(as_text, documents)), Counter(token for ids in documents for token in ids)
    epochs = []
    for epoch in range(2):
        steps = range(epoch * batches.rows_per_epoch, (epoch + 1) * batches.rows_per_epoch)
        texts = [piece.original[1:-1] for step in steps for piece in pieces(batches.batch(step))]
        assert all(as_text(ids) in searchable for ids in texts)
        seen = Counter(token for ids in texts for token in ids)
        assert not wanted - seen and (seen - wanted).total() < 62  # The last row closes the ring.
        epochs.append([searchable.index(as_text(ids)) for ids in texts if len(ids) == 62])
        assert abs(np.corrcoef(epochs[-1][:-1], epochs[-1][1:])[0, 1]) < 0.25
    assert set(epochs[0]) != set(epochs[1])


def test_a_run_of_tiny_documents_shares_pieces_and_loses_nothing(make):
    corpus, batches = make([*prose(100, (30, 30)), *"!" * 100], batch_size=1)
    assert batches.shape(1).sequences == 3
    rows = [pieces(batches.batch(step)) for step in range(batches.rows_per_epoch)]
    mark = corpus.tokenizer.backend.token_to_id("!")
    assert sum(piece.original.count(mark) for row in rows for piece in row) >= 100


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1000, 1025])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, np.repeat(seed_key(size), size))) == list(range(size))


@pytest.mark.parametrize("whole_word_mask", [False, True])
@pytest.mark.parametrize("ratio", [0.15, 0.4, 1.0])
def test_masking_keeps_its_rate_and_80_10_10_and_spares_special_tokens(make, any_tokenizer, whole_word_mask, ratio):
    documents = [document + " 語" for document in prose(200)]  # Unknown to two of the tokenizers.
    settings = {"tokenizer": any_tokenizer, "mask_ratio": ratio, "whole_word_mask": whole_word_mask}
    corpus, batches = make(documents, batch_size=1024, seq_length=128, **settings)
    batch, is_special = batches.batch(0), corpus.tokenizer.is_special
    labels = batch["labels"][: batch.labelled()].numpy()
    shown = batch["input_ids"][batch["masked_positions"][: batch.labelled()]].numpy()
    hidden = shown == corpus.tokenizer.special.mask
    ordinary = (~is_special[batch["input_ids"].numpy()]).sum() + hidden.sum()
    assert len(labels) / ordinary == pytest.approx(ratio, rel=0.02)
    assert [hidden.mean(), (shown == labels).mean()] == pytest.approx([0.8, 0.1], abs=0.01)
    assert not is_special[labels].any() and not is_special[shown[~hidden]].any()
    assert (batch["input_ids"] == corpus.tokenizer.special.mask).sum() == hidden.sum()


def test_masks_are_fresh_each_epoch_of_a_corpus_smaller_than_a_batch(make):
    corpus, batches = make(prose(1, (2, 2)))
    [document] = stored_ids(corpus.train)
    masks = np.array(
        [p.masked[1:-1] for step in range(8) for p in pieces(batches.batch(step)) if p.original[1:-1] == document]
    )
    assert batches.rows_per_epoch == 1 and len(masks) > 100
    assert ((masks.mean(axis=0) > 0.07) & (masks.mean(axis=0) < 0.25)).all()


def test_a_tiny_rate_may_mask_nothing(make):
    batch = make(mask_ratio=1e-9)[1].batch(0, range(3))
    assert batch.labelled() == 0 and batch["labels"].tolist() == [IGNORED] * 8


def test_whole_word_masking_takes_all_pieces_of_a_word_and_no_more(make, any_tokenizer):
    corpus, batches = make(prose(300, (1, 3)), tokenizer=any_tokenizer, whole_word_mask=True, seq_length=256)
    words_of = {}
    for document in prose(300, (1, 3)):
        encoding = corpus.tokenizer.backend.encode(document, add_special_tokens=False)
        # A token's word, by the text alone; the full stop is one of its own.
        words = [document[:end].count(" ") + document[:end].count(".") for _, end in encoding.offsets]
        bare = [token == "▁" for token in encoding.tokens]
        words_of[tuple(encoding.ids)] = [words[n + marker] for n, marker in enumerate(bare)]
    taken = Counter()
    for piece in pieces(batches.batch(0)):
        if words := words_of.get(tuple(piece.original[1:-1])):
            masked = {word for word, masked in zip(words, piece.masked[1:-1], strict=True) if masked}
            assert piece.masked[1:-1] == [word in masked for word in words]
            taken.update(f"{'long' if words.count(word) > 1 else 'short'}" for word in masked)
            taken.update("alone" for word in masked if not {word - 1, word + 1} & masked)
    assert min(taken["long"], taken["short"]) > 50 and taken["alone"] > 0.6 * (taken["long"] + taken["short"])


def test_pairs_are_cut_at_sentences_and_half_go_on_in_another_document(make, any_tokenizer):
    corpus, batches = make(tokenizer=any_tokenizer, next_sentence=True, batch_size=512, seq_length=128)
    documents, sep = [as_text(ids) for ids in stored_ids(corpus.train)], corpus.tokenizer.special.sep
    stop = corpus.tokenizer.backend.token_to_id(".")
    batch = batches.batch(0)
    pairs = [piece for piece in pieces(batch) if piece.next_sentence is not None]
    assert (
        len(pairs) == batch.labelled("next_sentence_labels") == (batch["next_sentence_labels"] != IGNORED).sum() > 512
    )
    assert np.mean([piece.next_sentence for piece in pairs]) == pytest.approx(0.5, abs=0.06)
    after_stop = []
    for piece in pairs:
        cut = piece.original.index(sep)
        first, second = as_text(piece.original[1:cut]), as_text(piece.original[cut + 1 : -1])
        assert first and second and piece.types == [0] * (cut + 1) + [1] * (len(second) + 1)
        if min(len(first), len(second)) > 25:  # Long enough to occur only once.
            [home], [origin] = ([text for text in documents if part in text] for part in (first, second))
            assert first + second in home if piece.next_sentence == 0 else origin != home
            assert ord(first[-1]) == stop
            after_stop.append(origin.startswith(second) or chr(stop) + second in origin)
    assert np.mean(after_stop) > 0.9


def test_validation_has_its_own_mask_ratio(make):
    corpus, _ = make()
    config = DataConfig(train="unused", seq_length=64, mask_ratio=0.4, valid_mask_ratio=0.25)
    batches = Batches(corpus.train, corpus.tokenizer, config, batch_size=64, seed=0)
    made = [batches.batch(0), validation_batches(corpus.train, corpus.tokenizer, config).batch(0)]
    ordinary = [sum(len(piece.original) - 2 for piece in pieces(batch)) for batch in made]
    ratios = [batch.labelled() / count for batch, count in zip(made, ordinary, strict=True)]
    assert ratios == pytest.approx([0.4, 0.25], abs=0.01)


def test_validation_is_one_fixed_bounded_pass(make, monkeypatch):
    corpus, _ = make()
    config = DataConfig(train="unused", seq_length=64)
    first, second = (validation_batches(corpus.train, corpus.tokenizer, config) for _ in range(2))
    assert first.batch_size == first.rows_per_epoch and torch.equal(first.batch(0).buffer, second.batch(0).buffer)
    monkeypatch.setattr("bert_engine.data.batches.steps.MAX_VALIDATION_TOKENS", 640)
    assert validation_batches(corpus.train, corpus.tokenizer, config).batch_size == 10


@pytest.mark.parametrize("next_sentence", [False, True])
def test_a_store_above_2_to_the_32_tokens_is_read_to_its_end(tmp_path, tokenizer_files, next_sentence, monkeypatch):
    monkeypatch.setattr(TokenStore, "_check", lambda *_: None)
    tokenizer = load_tokenizer(tokenizer_files["wordpiece"])
    size, word = 5 * 2**30, tokenizer.backend.token_to_id(WORDS[0])
    ids = np.memmap(tmp_path / "tokens.bin", np.uint16, "w+", shape=size)  # Sparse.
    np.array([0, 2**32 + 5, size]).tofile(tmp_path / "offsets.bin")
    np.zeros(tokenizer.vocab_size, np.int64).tofile(tmp_path / "counts.bin")
    sizes = {"vocab_size": tokenizer.vocab_size, "documents": 2, "tokens": size - 4, "short_document": 1000}
    (tmp_path / "store.json").write_text(json.dumps({"version": FORMAT_VERSION, **sizes}))
    config = DataConfig(train="unused", seq_length=16)
    batches = Batches(TokenStore(tmp_path), tokenizer, config, batch_size=64, seed=0, next_sentence=next_sentence)
    origins = batches._cutter.cut(100_000 * 64 + np.arange(64)).origins[:, 0]
    for origin in origins[origins > 2**32]:
        ids[origin : origin + 14] = word
    assert 0 < (origins > 2**32).sum() < 64
    assert [piece.original[1] == word for piece in pieces(batches.batch(100_000))] == (origins > 2**32).tolist()


def test_rows_outside_the_batch_are_refused(make):
    with pytest.raises(ValueError, match=r"rows within range\(64\); got 0 and range\(60, 65\)"):
        make()[1].batch(0, range(60, 65))


def test_prefetched_batches_reach_fixed_addresses_on_the_device_in_order(make, device):
    _, batches = make(next_sentence=True)
    threads = threading.active_count()
    static, seen = batches.batch(99, range(8)).to(device).clone(), []
    address = static["input_ids"].data_ptr()
    with made_ahead(batches.batch, ((step, range(8)) for step in count()), device) as ready:
        for batch in islice(ready, 40):
            assert batch.buffer.is_pinned() == (device.type == "cuda")
            seen.append(static.copy_(batch).clone())
    assert static["input_ids"].data_ptr() == address and threading.active_count() == threads
    for step, batch in enumerate(seen):
        assert pieces(batch.to("cpu")) == pieces(batches.batch(step, range(8)))
    with pytest.raises(ValueError, match="cannot take"):
        static.copy_(batches.batch(0, range(7)))
