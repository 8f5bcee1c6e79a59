import copy
import math

import pytest
import torch
from torch import nn

from bert_engine import initialize
from bert_engine.ops import amp
from bert_engine.runtime.config import ScheduleConfig, read_config
from tests.accuracy import GRADIENT_FACTOR, assert_as_accurate_as_torch
from tests.runtime.toys import assert_identical

# Less than a vector, an odd tail, exactly one chunk, several chunks, none at all.
SHAPES = [(), (3,), (7, 5), (64, 128), (131, 197), (0, 4)]
SETTINGS = {"lr": 0.01, "betas": (0.9, 0.98), "eps": 1e-6, "weight_decay": 0.1}


class Bag(nn.ParameterList):
    """Its gradients are whatever it is called with."""

    def __call__(self, gradients):
        return sum((p * g.to(p)).sum() for p, g in zip(self, gradients, strict=True) if g is not None)

    def half_precision_parameters(self):
        return self.parameters()


def make_bag(device):
    misaligned = torch.randn(1 + 33 * 9, device=device)[1:].view(33, 9)
    return Bag([*(torch.randn(shape, device=device) for shape in SHAPES), torch.zeros(4, 4, device=device), misaligned])


def gradients_of(bag, step):
    """Clipping bites on some steps only, and one parameter is unused on every third."""
    generator = torch.Generator().manual_seed(step)
    gradients = [torch.randn(p.shape, generator=generator) * (0.002, 0.02)[step % 2] for p in bag]
    gradients[2] = gradients[2] if step % 3 else None
    return gradients


def run_engine(bag, device, optimizer):
    trainer = initialize(bag, {"device": device, "precision": "fp32", "optimizer": SETTINGS | optimizer})
    for step in range(100):
        trainer.backward(trainer(gradients_of(bag, step)))
        trainer.step()


def run_reference(bag, make_optimizer):
    groups = [{"params": [p], "weight_decay": SETTINGS["weight_decay"] * (p.dim() > 1)} for p in bag]
    optimizer = make_optimizer(groups)
    for step in range(100):
        optimizer.zero_grad()
        bag(gradients_of(bag, step)).backward()
        nn.utils.clip_grad_norm_(bag.parameters(), 1.0)
        optimizer.step()
    return bag


def assert_follows(device, optimizer, make_reference):
    bag = make_bag(device)
    single, exact = (run_reference(copy.deepcopy(bag).to(t), make_reference) for t in (torch.float32, torch.float64))
    run_engine(bag, device, optimizer)
    for ours, theirs, truth in zip(bag, single, exact, strict=True):
        assert_as_accurate_as_torch(ours, theirs, truth, GRADIENT_FACTOR, name=str(ours.shape))


class PaperLamb(torch.optim.Optimizer):
    """Algorithm 2 of You et al., "Large Batch Optimization for Deep Learning"."""

    def __init__(self, groups, bias_correction=True, trust_ratio=(0, math.inf)):
        super().__init__(groups, {"t": 0, "m": 0, "v": 0})
        self.corrects, self.bounds = bias_correction, trust_ratio

    @torch.no_grad()
    def step(self):
        beta1, beta2 = SETTINGS["betas"]
        for s in self.param_groups:
            (x,) = s["params"]
            if x.grad is None:
                continue
            s["t"] += 1
            m = s["m"] = beta1 * s["m"] + (1 - beta1) * x.grad
            v = s["v"] = beta2 * s["v"] + (1 - beta2) * x.grad**2
            if self.corrects:
                m, v = m / (1 - beta1 ** s["t"]), v / (1 - beta2 ** s["t"])
            u = m / (v.sqrt() + SETTINGS["eps"]) + s["weight_decay"] * x
            trust = (x.norm() / u.norm()).clamp(*self.bounds) if x.any() and u.any() else 1
            x -= SETTINGS["lr"] * trust * u


def test_adamw_follows_torch_for_100_steps(device):
    assert_follows(device, {}, lambda groups: torch.optim.AdamW(groups, **SETTINGS))


@pytest.mark.parametrize("options", [{}, {"bias_correction": False, "trust_ratio": (0.01, 0.3)}])
def test_lamb_follows_the_paper_for_100_steps(device, options):
    assert_follows(device, {"name": "lamb", **options}, lambda groups: PaperLamb(groups, **options))


@pytest.mark.parametrize("name", ["adamw", "lamb", "muon"])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_update_itself_rounds_the_copies_and_clears_the_gradients(device, name, precision, dtype):
    bag = make_bag(device)
    trainer = initialize(bag, {"device": device, "precision": precision, "optimizer": {"name": name, "lr": 0.1}})
    copies = []

    def loss_of():
        copies[:] = amp.compute_weights(list(bag), dtype)
        return bag(gradients_of(bag, 1))

    trainer.accumulate(loss_of, weight=1, last=True)
    assert not trainer.update().result().skipped
    assert_identical(copies, [parameter.to(dtype) for parameter in bag])
    assert not any(parameter.grad.any() for parameter in bag)


def test_the_reported_norm_is_unscaled_and_taken_before_clipping(device):
    bag = make_bag(device)
    trainer = initialize(bag, {"device": device, "precision": "fp16"})
    gradients = gradients_of(bag, 1)
    trainer.backward(trainer(gradients), weight=37)
    expected = torch.cat([gradient.flatten() for gradient in gradients]).double().norm().item()
    assert expected > 1
    assert trainer.step().result().gradient_norm == pytest.approx(expected, rel=1e-6)


def test_biases_and_norms_never_decay_whatever_their_names(device):
    model = nn.ModuleDict({"norm": nn.Linear(4, 1), "dense": nn.LayerNorm(4), "grid": nn.LayerNorm((2, 4))})
    model.register_parameter("weight", nn.Parameter(torch.ones(4)))
    model.register_parameter("bias", nn.Parameter(torch.ones(1, 1, 4)))
    trainer = initialize(model, {"device": device, "optimizer": {"lr": 0.5, "weight_decay": 1}})
    before = copy.deepcopy(model.state_dict())
    trainer.backward(0 * sum(parameter.sum() for parameter in model.parameters()))
    trainer.step()
    assert_identical(model.state_dict(), before | {"norm.weight": before["norm.weight"] / 2})


@pytest.mark.parametrize(
    ("name", "after_warmup"),
    [
        ("linear", [1, 0.75, 0.5, 0.25, 0, 0]),
        ("cosine", [1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4, 0, 0]),
        ("constant", [1] * 6),
    ],
)
def test_the_rate_follows_the_schedule(name, after_warmup):
    bag = Bag([torch.zeros(1)])
    schedule = {"name": name, "warmup_ratio": 1 / 3, "total_steps": 6}
    trainer = initialize(bag, {"device": "cpu", "optimizer": {"lr": 2, "eps": 1e-12}, "schedule": schedule})
    for factor in [0.5, 1, *after_warmup]:
        before = bag[0].item()
        trainer.backward(trainer([torch.ones(1)]))
        assert trainer.step().result().rate == pytest.approx(2 * factor)
        assert before - bag[0].item() == pytest.approx(2 * factor, abs=1e-5)  # Adam's step for a steady gradient


@pytest.mark.parametrize("warmup_ratio", [0, 0.1, 1])
def test_a_run_of_one_step_learns(warmup_ratio):
    assert ScheduleConfig(warmup_ratio=warmup_ratio, total_steps=1).factor(0) == 1


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"name": "wsd", "warmup_steps": 2, "decay_ratio": 0.5}, [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]),
        ({"name": "wsd", "warmup_steps": 0, "decay_ratio": 0.25, "final_ratio": 0.5}, [1] * 7 + [0.75, 0.5, 0.5]),
        ({"name": "wsd", "warmup_ratio": 0.5, "decay_ratio": 1}, [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]),
        ({"name": "wsd", "warmup_steps": 0, "decay_ratio": 0}, [1] * 8),
        ({"warmup_steps": 4, "warmup_ratio": 0, "final_ratio": 0.2}, [0.25, 0.5, 0.75, 1, 1, 0.8, 0.6, 0.4, 0.2]),
        ({"name": "cosine", "warmup_steps": 6, "final_ratio": 0.5}, [n / 6 for n in range(1, 7)] + [1, 0.75, 0.5]),
        ({"warmup_steps": 2, "total_steps": None}, [0.5, 1, 1, 1]),
    ],
)
def test_warm_up_in_steps_a_held_rate_and_a_floor(schedule, factors):
    config = read_config({"schedule": {"total_steps": 8} | schedule}).schedule
    assert [config.factor(step) for step in range(len(factors))] == pytest.approx(factors)
