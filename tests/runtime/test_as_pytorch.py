"""In any loop the Engine gives the answer of plain PyTorch, or says that it cannot."""

import copy
import random
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

from bert_engine import create_layer, initialize
from tests.runtime.toys import WIDTH, Toy, assert_identical, batch, micro_step, toy_trainer, train, weights

SETTINGS = {"lr": 0.003, "betas": (0.9, 0.98), "eps": 1e-4, "weight_decay": 0.1}


class Layered(Toy):
    def __init__(self):
        super().__init__()
        self.layer = create_layer(
            {"hidden_size": WIDTH, "heads": 2, "attn_dropout_ratio": 0, "hidden_dropout_ratio": 0}
        )

    def forward(self, x, labels):
        return super().forward(self.layer(x[None])[0], labels)


class Twins:
    """Each method does one thing to an Engine's model, and the same to a copy that torch's AdamW trains."""

    def __init__(self, device, seed, folder):
        self.random, self.folder = random.Random(seed), folder
        self.ours = Layered().to(device)
        self.theirs = copy.deepcopy(self.ours)
        self.trainer = initialize(self.ours, {"device": device, "precision": "fp32", "optimizer": SETTINGS})
        groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for p in self.theirs.parameters()]
        self.optimizer = torch.optim.AdamW(groups, **SETTINGS)
        self.pending, self.total, self.begun, self.saved = [], 0, False, None

    def _batch(self):
        return [tensor.to(self.trainer.device) for tensor in batch(self.random.randrange(1000), rows=8)]

    def forward(self):
        inputs = self._batch()
        self.pending.append((self.trainer(*inputs), self.theirs(*inputs)))

    def backward(self):
        if not self.pending:
            self.forward()
        (ours, theirs), weight = self.pending.pop(self.random.randrange(len(self.pending))), self.random.randint(1, 9)
        self.trainer.backward(ours, weight)
        (theirs * weight).backward()
        self.total, self.begun = self.total + weight, True

    def accumulate(self):
        inputs, weight = self._batch(), self.random.randint(1, 9)
        self.trainer.accumulate(self.ours, *inputs, weight=weight)
        (self.theirs(*inputs) * weight).backward()
        self.total, self.begun = self.total + weight, True

    def step(self):
        if not self.begun:
            self.backward()
        self.trainer.step()
        for parameter in self.theirs.parameters():
            if parameter.grad is not None:
                parameter.grad /= self.total or 1
        nn.utils.clip_grad_norm_(self.theirs.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.pending, self.total, self.begun = [], 0, False

    def zero_grad(self):
        for model in (self.ours, self.theirs):
            model.zero_grad()
        self.total = 0

    def zero_one_part(self):
        for model in (self.ours, self.theirs):
            model.norm.zero_grad()

    def freeze_or_unfreeze(self):
        part, trains = self.random.choice(["first", "norm", "borrower", "layer"]), self.random.random() < 0.5
        for model in (self.ours, self.theirs):
            model.get_submodule(part).requires_grad_(trains)
        self.pending = []

    def evaluate(self):
        inputs = self._batch()
        self.ours.eval()
        with self.random.choice([torch.no_grad, torch.inference_mode])():
            torch.testing.assert_close(self.trainer(*inputs), self.theirs(*inputs), atol=1e-4, rtol=0)
        self.ours.train()

    def save(self):
        if self.begun:
            self.step()
        self.trainer.save_checkpoint(self.folder)
        self.saved = copy.deepcopy((self.theirs.state_dict(), self.optimizer.state_dict()))

    def load(self):
        if self.saved:
            self.trainer.load_checkpoint(self.folder)
            self.theirs.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))
            self.optimizer.zero_grad()
            self.pending, self.total, self.begun = [], 0, False


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_calls_gives_the_weights_of_plain_pytorch(device, tmp_path, seed):
    twins = Twins(device, seed, tmp_path)
    moves = [name for name in vars(Twins) if not name.startswith("_")] + ["backward", "step"] * 2
    history = twins.random.choices(moves, k=50)
    for index, move in enumerate(history):
        getattr(twins, move)()
        apart = max(
            (a - b).abs().max() for a, b in zip(twins.ours.parameters(), twins.theirs.parameters(), strict=True)
        )
        assert apart <= 1e-5, history[: index + 1]


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("spoil", [1, torch.nan])
def test_zero_grad_drops_a_micro_batch_with_its_weight_and_its_loss(device, to_none, spoil):
    plain, dropping = toy_trainer(device), toy_trainer(device)
    for trainer in (plain, dropping):
        trainer.module.unused.requires_grad_(False)
    dropping.backward(dropping(*batch(9)) * spoil, weight=3)
    dropping.module.zero_grad(set_to_none=to_none)
    assert micro_step(dropping, *batch(0)).result() == micro_step(plain, *batch(0)).result()
    assert_identical(weights(dropping), weights(plain))


@pytest.mark.parametrize(
    "zero",
    [
        lambda gradient: gradient.data.zero_(),
        lambda gradient: setattr(gradient, "data", torch.zeros_like(gradient)),
        lambda gradient: gradient.data.numpy().fill(0),
    ],
)
def test_zeroing_through_data_drops_a_micro_batch_too(zero):
    plain, dropping = toy_trainer(), toy_trainer()
    for trainer in (plain, dropping):
        trainer.module.unused.requires_grad_(False)
    dropping.backward(dropping(*batch(9)), weight=3)
    for parameter in dropping.module.parameters():
        if parameter.grad is not None:
            zero(parameter.grad)
    assert micro_step(dropping, *batch(0)).result() == micro_step(plain, *batch(0)).result()


def test_a_gradient_is_copied_and_saved_as_a_plain_tensor(tmp_path):
    trainer = toy_trainer()
    trainer.backward(trainer(*batch(0)))
    gradient = trainer.module.head.bias.grad
    torch.save(gradient, tmp_path / "gradient.pt")
    for other in (torch.load(tmp_path / "gradient.pt"), copy.deepcopy(gradient), gradient * 1):
        assert type(other) is torch.Tensor and torch.equal(other, gradient)


@pytest.mark.parametrize("to_none", [True, False])
def test_a_step_after_zero_grad_moves_by_momentum_only_where_the_gradients_are_zeros(to_none):
    trainer = toy_trainer()
    train(trainer, 1)
    before = trainer.module.head.bias.clone()
    trainer.backward(trainer(*batch(1)))
    trainer.module.zero_grad(set_to_none=to_none)
    trainer.step()
    assert torch.equal(trainer.module.head.bias, before) == to_none


@pytest.mark.parametrize("view", [torch.t, torch.detach, lambda weight: weight[1:3]])
def test_two_parameters_on_the_same_memory_are_refused_with_both_names(view):
    model = nn.ModuleDict({"encoder": nn.Linear(4, 4), "decoder": nn.Linear(4, 4)})
    model.decoder.weight = nn.Parameter(view(model.encoder.weight))
    with pytest.raises(ValueError, match=r"encoder\.weight and decoder\.weight"):
        initialize(model)


def test_parameters_side_by_side_in_one_tensor_are_trained():
    model = nn.ParameterList(torch.ones(4, 4).chunk(2, dim=1))
    trainer = initialize(model, {"device": "cpu", "optimizer": {"weight_decay": 0}})
    trainer.train_step(lambda: model[0].sum() - model[1].sum())
    assert (model[0] < 1).all() and (model[1] > 1).all()


def warnings_of(trainer, by_function=False):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            trainer.train_step(trainer.module, *batch(0)) if by_function else train(trainer, 1)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("by_function", [False, True])
def test_training_in_eval_mode_gives_one_warning(by_function):
    trainer = toy_trainer(dropout=0.1)
    trainer.module.eval()
    (message,) = warnings_of(trainer, by_function)
    assert "eval mode" in message and "model.train()" in message


@pytest.mark.parametrize("frozen", [False, True])
def test_a_part_in_eval_mode_is_named_unless_it_is_frozen(frozen):
    trainer = toy_trainer()
    trainer.module.first = nn.Sequential(trainer.module.first, nn.Dropout()).eval().requires_grad_(not frozen)
    assert [message.split()[0] for message in warnings_of(trainer)] == ([] if frozen else ["first"])


@pytest.mark.parametrize("rate", [0, 0.1])
def test_a_layer_of_ours_in_eval_mode_is_named_if_it_has_dropout(rate):
    model = Layered()
    model.layer = create_layer(replace(model.layer.config, attn_dropout_ratio=rate)).eval()
    messages = warnings_of(initialize(model, {"device": "cpu"}))
    assert [message.split()[0] for message in messages] == (["layer"] if rate else [])


def test_evaluating_without_no_grad_gives_no_warning():
    trainer = toy_trainer(dropout=0.1)
    trainer.module.eval()
    trainer(*batch(0))
    trainer.module.train()
    assert not warnings_of(trainer)
