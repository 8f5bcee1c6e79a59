"""Training by handing the Engine a loss function. test_graphs.py has what only a GPU does with it."""

import copy
from collections import UserDict, namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn

from bert_engine import initialize
from tests.runtime.toys import assert_identical, batch, count, toy_trainer, train, weights

Pair = namedtuple("Pair", "x labels")


class Packed:
    """A batch in one buffer."""

    def __init__(self, buffer):
        self.buffer = buffer

    def to(self, device):
        return Packed(self.buffer.to(device))

    def clone(self):
        return Packed(self.buffer.clone())

    def copy_(self, other):
        self.buffer.copy_(other.buffer)


FORMS = {
    "named tuple": (Pair, lambda pair: (pair.x, pair.labels), True),
    "tokenizer's": (lambda x, labels: UserDict(x=x, more=[labels, "text"]), lambda d: (d["x"], d["more"][0]), True),
    "object": (
        lambda x, labels: Packed(torch.cat([x, labels[:, None]], 1)),
        lambda packed: (packed.buffer[:, :-1].contiguous(), packed.buffer[:, -1].long()),
        "key",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_loss_function_trains_as_the_three_calls_do(device, form):
    wrap, unwrap, graph = FORMS[form]
    handed, called = (toy_trainer(device, dropout=0.3, schedule={"total_steps": 5}) for _ in range(2))

    def loss_of(given):
        return handed.module(*unwrap(given))

    for step in range(5):
        x, labels = batch(step)
        report = handed.train_step(loss_of, wrap(x, labels), weight=count(labels), graph=graph).result()
        assert report.loss == pytest.approx(train(called, 1)[0].loss, rel=1e-6)
    assert_identical(weights(handed), weights(called))


def test_train_step_ends_a_step_that_accumulate_began(device):
    parts, whole = toy_trainer(device), toy_trainer(device)
    for step in range(4):
        first, second = zip(*(tensor.chunk(2) for tensor in batch(step)), strict=True)
        parts.accumulate(parts.module, *first, weight=count(first[1]), graph=True)
        parts.accumulate(None, weight=0, graph=True)
        report = parts.train_step(parts.module, *second, weight=count(second[1]), graph=True).result()
        assert report.loss == pytest.approx(train(whole, 1)[0].loss, abs=1e-6)
    torch.testing.assert_close(weights(parts), weights(whole))


def test_an_input_that_requires_a_gradient_gets_it(device):
    trainer, (x, labels) = toy_trainer(device), batch(0)
    for _ in range(3):
        x = x.detach().to(device).requires_grad_()
        trainer.train_step(trainer.module, x, labels, graph=True)
        assert x.grad.any()


def test_a_preview_inside_evaluating_gives_results_that_last(device):
    trainer = toy_trainer(device, dropout=0.5, precision="bf16")
    batches = [[tensor.to(device) for tensor in batch(step)] for step in range(3)]
    with trainer.evaluating():
        losses = [trainer.preview(trainer.module, *inputs, graph=True) for inputs in batches]
        assert_identical(losses, [trainer.module(*inputs) for inputs in batches])


@pytest.mark.parametrize(("given", "message"), [({1}, "hashable constants.*got set"), (Packed(None), "graph=key")])
def test_an_input_that_a_graph_cannot_follow_is_refused_on_any_device(given, message):
    with pytest.raises(TypeError, match=message):
        toy_trainer().train_step(print, given, graph=True)


def test_the_gradient_caching_of_the_docs_takes_the_step_of_the_whole_batch_dropout_included(device):
    def contrastive_loss(outputs):
        return (outputs @ outputs.T).logsumexp(1).mean()

    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3))
    cached, whole = (initialize(copy.deepcopy(model), {"device": device, "precision": "fp32"}) for _ in range(2))
    chunks = torch.randn(11, 4).split(4)
    page = (Path(__file__).parents[2] / "docs" / "engine.md").read_text(encoding="utf-8")
    names = {"torch": torch, "trainer": cached, "model": cached.module, "chunks": chunks}
    example = page.split("### Gradient caching")[1].split("```python")[1].split("```")[0]
    exec(example.replace("report = trainer.update()", ""), names | {"contrastive_loss": contrastive_loss})

    # The three calls draw the same dropout for the same micro-batch.
    outputs = []
    for chunk in chunks:
        outputs.append(whole(chunk))
        whole.accumulate(None, weight=0)
    whole.backward(contrastive_loss(torch.cat(outputs)))
    ours, theirs = cached.update().result(), whole.update().result()
    assert (ours.loss, ours.gradient_norm) == pytest.approx((theirs.loss, theirs.gradient_norm), rel=1e-5)
    torch.testing.assert_close(weights(cached), weights(whole))
