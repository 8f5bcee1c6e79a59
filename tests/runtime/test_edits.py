"""Whatever a user does to the module after `initialize`, the Engine trains the module as it then is."""

import gc
import weakref

import pytest
import torch
from torch import nn

from bert_engine import initialize
from bert_engine.ops import amp
from tests.runtime.edits import TRACEABLE_EDITS, UNTRACEABLE_EDITS
from tests.runtime.toys import Borrower, Toy, assert_identical, batch, micro_step, toy_trainer, train, weights

NEW_MODULE = {"new module": lambda model, weight: setattr(model, "borrower", Borrower())}
EDITS = TRACEABLE_EDITS | UNTRACEABLE_EDITS | NEW_MODULE


@pytest.mark.parametrize("edit", EDITS)
def test_half_copies_are_never_stale_and_the_edited_weight_is_trained(device, edit):
    trainer = toy_trainer(device, precision="bf16")
    train(trainer, 1)
    x, labels = (tensor.to(device) for tensor in batch(1))
    EDITS[edit](trainer.module, trainer.module.borrower.weight)
    loss = trainer(x, labels)
    with torch.autocast(device.type, torch.bfloat16):
        assert loss == trainer.module(x, labels)  # Outside the Engine there are no copies.
    before = trainer.module.borrower.weight.clone()
    trainer.backward(loss)
    trainer.step()
    assert (trainer.module.borrower.weight != before).all()


@pytest.mark.parametrize("edit", EDITS)
def test_a_loss_function_and_its_graph_follow_edits_too(device, edit):
    trainer = toy_trainer(device, precision="bf16")
    trainer.owns_weights = edit not in UNTRACEABLE_EDITS
    x, labels = (tensor.to(device) for tensor in batch(1))
    for _ in range(2):
        trainer.accumulate(trainer.module, x, labels, weight=1, last=True, graph="only")
        trainer.update()
    EDITS[edit](trainer.module, trainer.module.borrower.weight)
    trainer.accumulate(trainer.module, x, labels, weight=1, last=True, graph="only")
    with torch.autocast(device.type, torch.bfloat16):
        expected = trainer.module(x, labels).item()
    assert trainer.update().result().loss == expected


@pytest.mark.parametrize(
    "habit",
    [
        lambda model: model.zero_grad(),
        lambda model: model.load_state_dict(model.state_dict(), assign=True),
        lambda model: model.to("cpu"),
    ],
)
def test_habits_between_steps_keep_the_optimizers_state(device, habit):
    plain, habitual = toy_trainer(device), toy_trainer(device)
    for _ in range(3):
        habit(habitual.module)
        assert train(habitual, 1) == train(plain, 1)
    assert_identical(weights(habitual), weights(plain))


@pytest.mark.parametrize(
    "reverse",
    [lambda p: p.grad.neg_(), lambda p: setattr(p, "grad", -p.grad), lambda p: setattr(p.grad, "data", -p.grad)],
)
def test_a_gradient_edited_before_the_step_is_the_one_used(reverse):
    model = nn.LayerNorm(2)
    trainer = initialize(model, {"device": "cpu"})
    trainer.backward(model.bias.sum())
    reverse(model.bias)
    trainer.step()
    assert (model.bias > 0).all()


def test_freezing_and_unfreezing_take_effect_at_once(device):
    trainer = toy_trainer(device, precision="bf16")
    weight = trainer.module.borrower.weight
    for trains in (False, True, False, True):
        weight.requires_grad_(trains)
        before = weight.clone()
        train(trainer, 1)
        assert torch.equal(weight, before) != trains


def test_outside_the_engine_gradients_go_through_autograd():
    trainer = toy_trainer()
    weight = trainer.module.borrower.weight
    micro_step(trainer, *batch(0))
    assert amp.gradient_destinations([weight]) == [None]
    assert torch.autograd.grad(trainer(*batch(0)), weight)[0].any()


def test_a_backward_through_weights_that_were_updated_since_is_refused():
    trainer = toy_trainer()
    old = trainer(*batch(0))
    train(trainer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trainer.backward(old)


def test_a_dropped_engine_frees_the_model(device):
    trainer = initialize(Toy(), {"device": device})
    trainer.accumulate(trainer.module, *(tensor.to(device) for tensor in batch(0)), weight=1, last=True, graph="only")
    trainer.update()
    parameter = weakref.ref(trainer.module.head.weight)
    del trainer
    gc.collect()
    assert parameter() is None
