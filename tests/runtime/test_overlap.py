"""A step whose forward runs beside the last update gives the bits of one that waits for it."""

from functools import partial

import pytest
import torch
from torch import nn

from bert_engine import create_layer, initialize
from bert_engine.runtime.optimizers import optimizer
from tests.runtime.toys import assert_identical, weights

pytestmark = pytest.mark.gpu


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(500, 512)
        self.layers = nn.ModuleList(create_layer({"hidden_size": 512, "heads": 8}) for _ in range(7))
        self.head = nn.Linear(512, 1)

    def forward(self, ids):
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).float().square().mean()


def trained(overlapped, precision, between, rule="adamw"):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Stack()
    model.layers[2].inter_w.requires_grad_(False)
    trainer = initialize(
        model, {"precision": precision, "optimizer": {"name": rule, "lr": 1e-3}, "gradient_clipping": 1.0}
    )
    trainer.owns_weights, reports = True, []
    batches = [torch.randint(500, (4, 16 - 8 * (number % 3 == 2))).pin_memory() for number in range(16)]
    for number, ids in enumerate(batches):
        torch.cuda._sleep(10**7)  # The host gets far ahead, so that only the events keep the order.
        step = partial(trainer.run_step, short=number % 7 != 3) if overlapped else trainer.train_step
        reports.append(step(model, ids, weight=1, graph=True))
        if number % 5 == 4:
            torch.cuda._sleep(10**7)
            between(trainer, ids)
    return [report.result() for report in reports], weights(trainer), trainer


def edit(trainer, _):
    with torch.no_grad():
        trainer.module.layers[0].attn_ow.mul_(0.5)


def evaluate(trainer, ids):
    with trainer.evaluating():
        trainer.module(ids.cuda(non_blocking=True))


def plain_step(trainer, ids):
    trainer.train_step(trainer.module, ids, graph=True)


def abandoned_step(trainer, ids):
    trainer.accumulate(trainer.module, ids, graph=True)
    trainer.abandon_step()


@pytest.mark.parametrize(
    ("precision", "between"), [("bf16", edit), ("fp16", evaluate), ("bf16", plain_step), ("bf16", abandoned_step)]
)
def test_the_bits_are_the_same_whatever_comes_between_steps(monkeypatch, precision, between):
    monkeypatch.setattr(optimizer, "LARGE_UPDATE", 1)
    reports, found, trainer = trained(True, precision, between)
    expected_reports, expected, _ = trained(False, precision, between)
    assert trainer._optimizer.overlap is not None
    assert reports == expected_reports
    assert_identical(found, expected)


@pytest.mark.parametrize(
    ("precision", "rule"), [("bf16", "muon"), ("fp16", "lamb"), ("fp8", "adamw"), ("fp32", "adamw")]
)
def test_gradients_that_are_overwritten_give_the_bits_of_cleared_ones(monkeypatch, request, precision, rule):
    if precision == "fp8":
        request.getfixturevalue("small_fp8")
    monkeypatch.setattr(optimizer, "LARGE_UPDATE", 1)
    reports, found, trainer = trained(True, precision, plain_step, rule)
    assert trainer.module.layers[0].attn_ow.grad.any()
    expected_reports, expected, _ = trained(False, precision, plain_step, rule)
    assert reports == expected_reports
    assert_identical(found, expected)


@pytest.mark.parametrize(("precision", "hopper"), [("bf16", "1"), ("bf16", "0"), ("fp8", "1")])
def test_a_large_step_overwrites_all_of_the_last_ones_gradients(monkeypatch, request, precision, hopper):
    """Its weight gradients are the library's, which may choose another order for a sum that adds to nothing."""
    if precision == "fp8":
        request.getfixturevalue("small_fp8")
    monkeypatch.setenv("BERT_ENGINE_HOPPER", hopper)
    monkeypatch.setattr(optimizer, "LARGE_UPDATE", 1)
    with torch.device("cuda"):
        layer = create_layer({"hidden_size": 1024, "heads": 16, "attn_dropout_ratio": 0, "hidden_dropout_ratio": 0})
        batches, target = torch.randn(3, 10, 512, 1024), torch.randn(1024)
    trainer = initialize(layer, {"precision": precision, "optimizer": {"lr": 1e-30}})

    def loss_of(x):
        return (layer(x) * target).sin().mean()

    for x in batches:
        trainer.run_step(loss_of, x, weight=1, graph=True)
    found = [parameter.grad.clone() for parameter in layer.parameters()]
    trainer.accumulate(loss_of, batches[-1])
    for ours, parameter in zip(found, layer.parameters(), strict=True):
        assert (ours - parameter.grad).norm() < 1e-3 * parameter.grad.norm()
