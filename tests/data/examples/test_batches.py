"""Framing, packing, the order of examples, and the held-out sample."""

import itertools

import numpy as np
import pytest
import torch

from bert_engine.data.examples.examples import Ragged
from bert_engine.data.examples.framing import Framer
from bert_engine.data.examples.holdout import hold_out
from bert_engine.data.examples.packing import Buckets, exact_shape, round_up
from bert_engine.data.examples.sampling import Order
from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.models.huggingface.pretrained import Pretrained
from tests.tasks.toys import LIMIT, WORDS, labelled, paired, read, tagged, task_of, write


@pytest.mark.parametrize(("family", "limit"), [("Bert", 12), ("Bert", 13), ("Roberta", 13), ("XLMRoberta", 12)])
def test_texts_and_pairs_are_framed_and_cut_as_by_transformers(model_of, family, limit):
    tokenizer = load_tokenizer(model_of(family))
    texts = [" ".join(WORDS[:length]) for length in (0, 1, 3, 4, 5, 6, 9, 10, 11, 12)]
    for columns in ([texts], [list(column) for column in zip(*itertools.product(texts, texts), strict=True)]):
        framer = Framer(tokenizer, limit)
        ours = framer.frame(*map(framer.encode, columns))
        whole = tokenizer.transformers(*columns)["input_ids"]
        theirs = tokenizer.transformers(*columns, truncation=True, max_length=limit)
        assert [ours["ids"][row].tolist() for row in range(ours.count)] == theirs["input_ids"]
        types = [one for row in theirs.get("token_type_ids", []) for one in row] or [0] * ours.tokens
        assert ours["types"].values.tolist() == types
        assert ours["cut"].values.sum() == sum(len(ids) > limit for ids in whole) > 0


def test_of_two_huge_texts_the_longer_keeps_the_odd_token(bert):
    tokenizer, short, long = load_tokenizer(bert), "ba " * 500, "ba  " * 900
    ours = Framer(tokenizer, 8).frame_texts([short, long], [long, short])
    theirs = tokenizer.transformers([short, long], [long, short], truncation=True, max_length=8)
    assert [ours["types"][row].tolist() for row in range(2)] == theirs["token_type_ids"]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_huge_text_is_tokenized_only_as_far_as_it_is_kept(bert, side):
    tokenizer = load_tokenizer(bert)
    tokenizer.transformers.truncation_side = tokenizer.truncation_side = side
    framer, text = Framer(tokenizer, 8), "ba" + " " * 900 + " ".join(WORDS * 500)
    tokens = framer.encode_start([text])
    assert len(tokens.values) < 2000
    assert framer.frame(tokens)["ids"][0].tolist() == tokenizer.transformers.encode(text, truncation=True, max_length=8)


def test_sizes_are_few_and_waste_little():
    assert all(0 <= round_up(tokens) - tokens < max(128, tokens / 8) for tokens in range(1, 70_000, 7))
    assert len({round_up(tokens) for tokens in range(4097, 16385)}) == 16


@pytest.mark.parametrize(
    ("task", "rows"),
    [
        ("classify", labelled(30)),
        ("classify", [row | {"label": [row["label"], "all"]} for row in labelled(30)]),
        ("classify", [row | {"label": len(row["text"]) / 7} for row in labelled(30)]),
        ("tag", tagged(30)),
        ("embed", paired(30, negatives=2)),
    ],
)
def test_filler_changes_neither_the_loss_nor_a_gradient(bert, tmp_path, task, rows):
    problem, source = task_of(task, bert), Pretrained.find(bert)
    examples = read(problem, write(tmp_path / "data.jsonl", rows))
    model = problem.complete(source.build(problem.with_head(source.config))[0], 32)
    some, results = examples.take(np.arange(3, 30, 4)), []
    for shape in (exact_shape(some), Buckets(examples, 16, LIMIT)(some)):
        batch = problem.pack_for_loss(some, shape)
        assert batch["cu_seqlens"][-1] == shape.tokens and batch["cu_seqlens"].diff().max() <= shape.longest
        loss = problem.loss(model, batch)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert shape.tokens > some.tokens
    torch.testing.assert_close(results[1], results[0])


def test_each_epoch_has_every_example_once_in_an_order_of_its_own():
    order = Order(103, 10, seed=3)
    first, second = ([order.rows(step) for step in range(start, start + 11)] for start in (0, 11))
    assert [len(rows) for rows in second] == [order.size(step) for step in range(11, 22)] == [10] * 10 + [3]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(103))
    assert np.ptp(first[0]) > 50
    assert first[0].tolist() not in (second[0].tolist(), Order(103, 10, seed=4).rows(0).tolist())


def test_the_held_out_sample_has_every_class_that_can_spare_a_row():
    classes = np.repeat(np.arange(6), [2000, 1000, 9, 2, 1, 3])
    held = hold_out(Ragged.cut(classes))
    assert np.bincount(classes[held], minlength=6).tolist() == [100, 50, 1, 1, 0, 1]
    assert np.flatnonzero(held)[:100].max() > 1000


def test_a_row_with_the_only_example_of_a_class_stays_in_training():
    rows = [[0, 1], [0], [2, 3], [2, 4], [], []]
    held = hold_out(Ragged.of(rows))
    assert held[:4].tolist() == [False, True, False, False]
    assert held[4:].sum() == 1
