"""A swapped model in transformers' own Trainer."""

import copy

import pytest
import safetensors.torch
import torch
from transformers import Trainer, TrainingArguments

import bert_engine
from tests.models.swap.models import batch, relative_error, tiny, with_swapped


@pytest.fixture
def make_trainer(tmp_path, device):
    rows = batch(lengths=[3, 11, 7, 5, 9, 4, 11, 6])
    data = [{name: tensor[i] for name, tensor in rows.items()} for i in range(8)]

    def make(model, optimizer=None, **arguments):
        defaults = {"max_steps": 4, "learning_rate": 1e-2, "weight_decay": 0.5, "save_strategy": "no"}
        arguments = TrainingArguments(
            str(tmp_path),
            per_device_train_batch_size=4,
            use_cpu=device.type == "cpu",
            disable_tqdm=True,
            adam_epsilon=1e-4,  # so that the rounding in the key bias's gradient does not grow into a step
            **{**defaults, **arguments},
        )
        return Trainer(model, arguments, train_dataset=data, eval_dataset=data, optimizers=(optimizer, None))

    return make


def assert_same_weights(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    assert max(relative_error(ours[name].cpu(), theirs[name].cpu()) for name in theirs) <= tolerance


@pytest.mark.parametrize("family", ["Bert", "ModernBert"])
def test_trains_to_the_same_weights_with_the_same_decay_groups(make_trainer, family):
    groups, models = [], with_swapped(tiny(family))
    for model in models:
        trainer = make_trainer(model, gradient_accumulation_steps=2)
        trainer.train()
        names = {parameter: name for name, parameter in model.named_parameters()}
        groups.append([(g["weight_decay"], [names[p] for p in g["params"]]) for g in trainer.optimizer.param_groups])
    assert groups[0] == groups[1]
    assert_same_weights(*(model.state_dict() for model in models))


def test_an_optimizer_made_before_the_swap(make_trainer, device):
    original = tiny().to(device)
    swapped, start = copy.deepcopy(original), copy.deepcopy(original.state_dict())
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (original, swapped)]
    for model, optimizer in zip([original, bert_engine.replace_layers(swapped)], optimizers, strict=True):
        make_trainer(model, optimizer).train()
    assert_same_weights(swapped.state_dict(), original.state_dict())
    name = "bert.encoder.layer.0.attention.self.query.weight"
    assert relative_error(swapped.state_dict()[name], start[name]) > 1e-3


def test_resumes_from_a_checkpoint_with_dropout(make_trainer, tmp_path):
    whole, resumed = (bert_engine.replace_layers(tiny(dropout=0.2)) for _ in range(2))
    make_trainer(whole, save_strategy="steps", save_steps=2, gradient_checkpointing=True).train()
    make_trainer(resumed).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same_weights(resumed.state_dict(), whole.state_dict(), 1e-6)


def test_loads_the_best_model_at_the_end(make_trainer):
    model = bert_engine.replace_layers(tiny())
    each_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    # The highest loss counts as best, so that it is not the last step's.
    trainer = make_trainer(model, **each_step, load_best_model_at_end=True, greater_is_better=True)
    trainer.train()
    best = trainer.state.best_model_checkpoint
    assert not best.endswith("-4")
    assert_same_weights(model.state_dict(), safetensors.torch.load_file(f"{best}/model.safetensors"), 0)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_the_unchanged_model(make_trainer, device, precision):
    if (device.type, precision) == ("cpu", "fp16"):
        pytest.skip("Trainer's fp16 needs a GPU")
    trainers = [make_trainer(model, **{precision: True}, learning_rate=1e-3) for model in with_swapped(tiny())]
    theirs, ours = (trainer.train().training_loss for trainer in trainers)
    assert ours == pytest.approx(theirs, rel=2e-2)
