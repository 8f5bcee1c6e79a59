"""The Engine with the real layer."""

import copy
from pathlib import Path

import pytest
import torch

import bert_engine
from bert_engine.runtime.config import LAYER_OPTIONS
from tests.accuracy import GRADIENT_FACTOR, assert_as_accurate_as_torch
from tests.layer.reference import make_layer
from tests.runtime.toys import Toy, assert_identical, layer_stack, weights


def loss_of(output):
    return output.float().sin().mean()


def trained(device, graph=None, **config):
    trainer = bert_engine.initialize(layer_stack(dropout=0.1), {"device": device, "precision": "bf16", **config})
    for step in range(3):
        for rows in (3, 2):
            x = torch.randn(rows, 9, 128, generator=torch.Generator().manual_seed(step)).to(device)
            trainer.accumulate(
                lambda x: loss_of(trainer.module(x)), x, weight=rows / 5, last=False, graph=graph and rows
            )
        assert not trainer.update().result().skipped
    return weights(trainer)


def assert_accumulates_as_plain_autocast(model, x):
    """`x` holds two micro-batches."""
    plain, exact = copy.deepcopy(model), copy.deepcopy(model)
    trainer = bert_engine.initialize(model, {"device": x.device, "precision": "bf16", "accumulation_steps": 2})
    for part in x:
        trainer.backward(loss_of(trainer(part)))
        (loss_of(exact(part)) / 2).backward()
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = loss_of(plain(part)) / 2
        loss.backward()
    for (name, ours), theirs, truth in zip(
        model.named_parameters(), plain.parameters(), exact.parameters(), strict=True
    ):
        if ours.requires_grad:
            assert_as_accurate_as_torch(ours.grad, theirs.grad, truth.grad.double(), GRADIENT_FACTOR, name)


def test_lent_copies_and_destinations_give_the_gradients_of_plain_autocast(backend):
    model = layer_stack().to(backend)
    model[0].inter_w.requires_grad_(False)
    assert_accumulates_as_plain_autocast(model, torch.randn(2, 3, 9, 128, device=backend))
    assert model[0].inter_w.grad is None


@pytest.mark.parametrize("tied", [False, True])
def test_gradients_add_up_even_for_weights_tied_within_a_layer(backend, tied):
    layer = make_layer(backend, 136, heads=1, intermediate_size=136)
    if tied:
        layer.inter_w = layer.output_w = layer.attn_ow
    assert_accumulates_as_plain_autocast(layer, torch.randn(2, 3, 50, 136, device=backend))


def test_a_hook_on_a_weight_sees_and_changes_its_gradient(device):
    model = layer_stack()
    trainer = bert_engine.initialize(model, {"device": device, "precision": "bf16"})
    model[0].inter_w.register_hook(torch.tril)
    trainer.backward(loss_of(trainer(torch.randn(3, 9, 128))))
    assert model[0].inter_w.grad.any() and not model[0].inter_w.grad.triu(1).any()


@pytest.mark.parametrize("flag", [option for option in LAYER_OPTIONS if option != "gradient_checkpointing"])
def test_a_flag_is_set_on_every_layer_where_it_is_given_and_only_there(flag):
    model = layer_stack()
    for config, expected in [({flag: True}, True), ({}, True), ({flag: False}, False)]:
        bert_engine.initialize(model, {"device": "cpu", **config})
        assert [getattr(layer.config, flag) for layer in model] == [expected] * 2


def test_gradient_checkpointing_keeps_less_and_trains_bit_for_bit_the_same(backend):
    def bytes_kept(on):
        trainer = bert_engine.initialize(layer_stack(), {"device": backend, "gradient_checkpointing": on})
        x, kept = torch.randn(2, 9, 128, device=backend), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda t: t):
            trainer(x)
        return sum(tensor.nbytes for tensor in kept if 18 in tensor.shape or 9 in tensor.shape)

    assert bytes_kept(True) * 8 < bytes_kept(False)
    assert_identical(trained(backend, gradient_checkpointing=True), trained(backend))


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["0", "1"])
@pytest.mark.parametrize(
    "options", [{}, {"gradient_checkpointing": True}, {"precision": "fp16"}, {"precision": "fp32"}]
)
def test_graphs_train_the_layers_bit_for_bit_as_eager_steps_do(monkeypatch, hopper, options):
    monkeypatch.setenv("BERT_ENGINE_HOPPER", hopper)
    assert_identical(trained("cuda", graph=True, **options), trained("cuda", **options))


def test_options_that_nothing_takes_are_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="gelu_checkpoint: no effect, since Toy has none"):
        bert_engine.initialize(Toy(), {"device": "cpu", "gelu_checkpoint": True, "test_gemm": False})


def test_an_unchanged_hugging_face_model_trains_with_its_own_gradient_checkpointing(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes))
    trainer = bert_engine.initialize(
        model, {"device": device, "gradient_checkpointing": True, "optimizer": {"lr": 0.01}}
    )
    assert model.bert.encoder.layer[0].gradient_checkpointing
    ids, losses = torch.randint(20, (4, 8)), []
    for _ in range(20):
        trainer.backward(trainer(input_ids=ids, labels=ids).loss)
        losses.append(trainer.step().result().loss)
    assert losses[-1] < losses[0] - 1


def test_the_example_in_the_docs_runs(monkeypatch, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "engine.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["trainer"].steps == 10
