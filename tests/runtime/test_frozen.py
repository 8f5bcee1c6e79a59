"""Frozen weights cost no gradient, no fp32 copy and no optimizer state, and need no place in a checkpoint."""

import pytest
import torch

from bert_engine import initialize
from bert_engine.runtime import checkpoint
from bert_engine.support.errors import UserError
from tests.runtime.toys import Toy, assert_identical, toy_trainer, train, weights


def head_only(device, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    model = Toy().to(dtype).requires_grad_(False)
    model.head.requires_grad_()
    return initialize(model, {"device": device, "precision": "bf16", "optimizer": {"lr": 0.01}})


def stored(folder, part):
    return set(checkpoint.read_tensors(folder, checkpoint.read_manifest(folder), part))


def test_frozen_half_precision_weights_stay_as_they_are_until_they_are_trained(device):
    trainer = head_only(device, torch.bfloat16)
    model, twin = trainer.module, initialize(head_only(device, torch.bfloat16).module.float(), trainer.config)
    assert train(trainer, 3) == train(twin, 3)
    assert {model.first.weight.dtype, model.first.bias.dtype, model.borrower.weight.dtype} == {torch.bfloat16}
    assert model.first.weight.grad is None and model.head.weight.dtype == torch.float32
    for each in (trainer, twin):
        each.module.requires_grad_()
    assert train(trainer, 3) == train(twin, 3)
    assert_identical(weights(trainer), weights(twin))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_without_frozen_weights_resumes_a_model_that_has_them(device, tmp_path, dtype):
    unbroken, resumed = head_only(device, dtype), head_only(device, dtype)
    train(unbroken, 2)
    unbroken.save_checkpoint(tmp_path, frozen=False)
    assert stored(tmp_path, "weights") == {"head.weight", "head.bias"}
    assert all("/head." in name for name in stored(tmp_path, "optimizer"))
    resumed.load_checkpoint(tmp_path)
    assert train(resumed, 2) == train(unbroken, 2)
    head_only("cpu").load_checkpoint(tmp_path)
    with pytest.raises(UserError, match=r"the frozen first\.weight, which it leaves out, had other values"):
        head_only(device, dtype, seed=1).load_checkpoint(tmp_path)


def test_by_default_a_checkpoint_restores_frozen_weights_too(tmp_path):
    saved, other = head_only("cpu"), head_only("cpu", seed=1)
    saved.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    assert_identical(weights(other), weights(saved))


def test_only_a_weight_that_was_never_trained_is_left_out(tmp_path):
    trainer = toy_trainer()
    for part in (trainer.module.first, trainer.module.norm):
        part.requires_grad_(False)
        train(trainer, 1)
    trainer.save_checkpoint(tmp_path, frozen=False)
    assert set(checkpoint.read_manifest(tmp_path).left_out) == {"first.weight", "first.bias"}
    assert not any("first" in name for name in stored(tmp_path, "optimizer"))
