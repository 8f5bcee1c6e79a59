import copy
import math

import pytest
import torch
from torch import nn

from bert_engine import initialize
from bert_engine.runtime.reports import Diverged
from bert_engine.support.errors import UserError
from tests.runtime.toys import Toy, assert_identical, batch, count, micro_step, toy_trainer, train, weights


def test_accumulating_unequal_counts_gives_the_loss_and_gradient_of_one_big_batch(device):
    whole, parts = toy_trainer(device), toy_trainer(device, accumulation_steps=4)
    for one, four in zip(train(whole, 20), train(parts, 20), strict=True):
        assert four.loss == pytest.approx(one.loss, abs=1e-5)
        assert four.gradient_norm == pytest.approx(one.gradient_norm, rel=1e-5)
    torch.testing.assert_close(weights(parts), weights(whole))


def test_only_each_accumulation_steps_th_step_updates():
    trainer = toy_trainer(accumulation_steps=3)
    changed = []
    for step in range(6):
        before = trainer.module.head.weight.clone()
        micro_step(trainer, *batch(step))
        changed.append(not torch.equal(before, trainer.module.head.weight))
    assert changed == [False, False, True] * 2
    assert trainer.steps == 2


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_with_fp32_parameters_and_leaves_unused_ones_alone(device, precision):
    trainer = toy_trainer(device, precision=precision)
    before = weights(trainer)
    reports = train(trainer, 60)
    assert sum(report.loss for report in reports[-10:]) < 0.5 * sum(report.loss for report in reports[:10])
    assert {parameter.dtype for parameter in trainer.module.parameters()} == {torch.float32}
    assert_identical(weights(trainer)["unused.weight"], before["unused.weight"])


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.half)]
)
def test_the_module_runs_in_the_engines_precision_on_the_engines_device(device, precision, dtype):
    trainer = initialize(nn.Linear(3, 3).bfloat16(), {"device": device, "precision": precision})
    output = trainer(input=torch.ones(3))
    assert (output.dtype, output.device.type, trainer.module.weight.dtype) == (dtype, device.type, torch.float32)


def test_auto_precision_is_bf16_on_a_gpu_and_fp32_on_a_cpu(device):
    assert initialize(Toy(), {"device": device}).precision == {"cuda": "bf16", "cpu": "fp32"}[device.type]


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_micro_batch_in_which_nothing_counts_changes_nothing(device, as_tensor):
    plain, padded = toy_trainer(device), toy_trainer(device, accumulation_steps=2)
    x, labels = batch(0)
    empty = padded(x, torch.full_like(labels, -100))
    assert empty.isnan()
    padded.backward(empty, weight=torch.zeros((), dtype=torch.long, device=device) if as_tensor else 0)
    padded.step()
    assert micro_step(padded, x, labels).result().loss == micro_step(plain, x, labels).result().loss
    assert_identical(weights(padded), weights(plain))


def test_a_step_in_which_nothing_counts_is_no_failure(device):
    trainer = toy_trainer(device, precision="fp16")
    before = weights(trainer)
    x, labels = batch(0)
    report = micro_step(trainer, x, torch.full_like(labels, -100)).result()
    assert (report.loss, report.skipped, report.skipped_in_a_row, report.loss_scale) == (0, True, 0, 2**16)
    assert_identical(weights(trainer), before)


@pytest.mark.parametrize("name", ["adamw", "lamb", "muon"])
def test_an_fp16_overflow_is_skipped_counted_and_leaves_no_trace(device, name):
    trainer = toy_trainer(device, precision="fp16", optimizer={"name": name})
    before = weights(trainer)
    trainer.backward(trainer(*batch(0)) * 1e6)
    report = trainer.step().result()
    assert (report.skipped, report.skipped_steps, report.loss_scale) == (True, 1, 2**15)
    assert_identical(weights(trainer), before)
    trainer.backward(trainer(*batch(0)) / 8)
    report = trainer.step().result()
    assert (report.skipped, report.skipped_steps, report.skipped_in_a_row) == (False, 1, 0)
    assert all(tensor.isfinite().all() for tensor in weights(trainer).values())


def test_the_loss_scale_doubles_after_1000_good_steps():
    trainer = initialize(nn.LayerNorm(2), {"device": "cpu", "precision": "fp16"})
    scales = []
    for _ in range(1000):
        trainer.backward(trainer.module.bias.sum())
        scales.append(trainer.step().result().loss_scale)
    assert scales == [2**16] * 999 + [2**17]


@pytest.mark.parametrize("first_weight", [0, 1, 10**6])
def test_a_large_weight_does_not_keep_fp16_overflowing(device, first_weight):
    trainer = toy_trainer(device, precision="fp16")
    skipped = []
    for weight in (first_weight, 10**6, 10**6, 10**6):
        trainer.backward(trainer(*batch(0)) / 8, weight=weight)
        skipped.append(trainer.step().result().skipped)
    assert skipped[1:] == [first_weight != 10**6, False, False]


@pytest.mark.parametrize("spoil", [lambda loss: loss * math.nan, lambda loss: loss + math.inf])
def test_a_loss_that_stays_nan_stops_training_with_the_cause_and_the_weights_intact(device, spoil):
    trainer = toy_trainer(device)
    before = weights(trainer)
    with pytest.raises(Diverged, match=r"32 skipped steps in a row: the loss is (nan|inf)"):
        for _ in range(50):
            trainer.backward(spoil(trainer(*batch(0))))
            trainer.step()
    assert_identical(weights(trainer), before)


def test_any_cut_into_micro_batches_gives_the_step_of_one_batch(device):
    whole, cut = toy_trainer(device), toy_trainer(device)
    for step, sizes in enumerate([[24], [1, 20, 3], [10, 10, 4]]):
        x, labels = (tensor.to(device) for tensor in batch(step))
        for piece in zip(x.split(sizes), labels.split(sizes), strict=True):
            cut.accumulate(cut.module, *piece, weight=count(piece[1]) / count(labels), last=False)
        assert cut.update().result().loss == pytest.approx(train(whole, 1)[0].loss, abs=1e-6)
    torch.testing.assert_close(weights(cut), weights(whole))


def test_an_abandoned_step_leaves_no_trace(device):
    unbroken, interrupted = (toy_trainer(device, dropout=0.3, accumulation_steps=2) for _ in range(2))
    train(interrupted, 1)
    micro_step(interrupted, *batch(9))
    interrupted.abandon_step()
    assert train(interrupted, 2) == train(unbroken, 3)[1:]
    assert_identical(weights(interrupted), weights(unbroken))


def test_sparse_gradients_and_strided_weights_are_trained():
    model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 4))
    model[1].weight.data = model[1].weight.data.T
    reference = copy.deepcopy(model)
    reference[0].sparse = False
    for each in (model, reference):
        trainer = initialize(each, {"device": "cpu"})
        trainer.backward(trainer(torch.tensor([1, 1, 4])).square().mean())
        trainer.step()
    assert_identical(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"precison": "bf16"}, "unknown key precison; did you mean precision"),
        ({"optimizer": {"lr": -1}}, "optimizer.lr must"),
        ({"optimizer": {"trust_ratio": [0.01, 0.3]}}, "only lamb"),
        ({"optimizer": {"name": "lamb", "trust_ratio": [0.3, 0.01]}}, "lowest, highest"),
        ({"schedule": {"name": "cosine"}}, "needs schedule.total_steps"),
        ({"device": "tpu"}, "auto, cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, "of GPUs torch finds"),
    ],
)
def test_a_bad_config_is_refused_by_key(config, message):
    with pytest.raises(UserError, match=message):
        initialize(Toy(), config)


def test_a_config_may_be_a_file(tmp_path):
    (tmp_path / "engine.yaml").write_text("optimizer: {lr: 1e-4}")
    assert train(initialize(Toy(), tmp_path / "engine.yaml"), 1)[0].rate == 1e-4


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (print, "torch.nn.Module"),
        (nn.ReLU(), "requires a gradient"),
        (nn.Linear(2, 2).double(), "weight is torch.float64"),
        (nn.Linear(2, 2, device="meta"), "weight has none"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        initialize(model)


def test_misuse_is_refused_and_training_goes_on_unharmed():
    trainer, untroubled = toy_trainer(), toy_trainer()
    loss = trainer(*batch(0))
    with pytest.raises(RuntimeError, match="needs a backward"):
        trainer.step()
    for arguments, message in [
        ((loss.expand(2),), r"one element; got shape \[2\]"),
        ((None,), "got NoneType"),
        ((loss.detach(),), "require a gradient"),
        ((loss, -1), "0 or more; got -1"),
        ((loss, math.nan), "got nan"),
        ((loss, torch.ones(2)), "number of items"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.backward(*arguments)
    assert train(trainer, 2) == train(untroubled, 2)
