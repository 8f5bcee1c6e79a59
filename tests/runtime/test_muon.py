import copy

import pytest
import torch
from torch import nn

from bert_engine import create_layer, initialize
from bert_engine.native import extension
from bert_engine.runtime import checkpoint
from bert_engine.runtime.optimizers import muon
from bert_engine.support.errors import UserError
from tests.runtime.test_optimizer import Bag
from tests.runtime.toys import assert_identical, toy_trainer, train, weights

SETTINGS = {"lr": 0.02, "weight_decay": 0.1}
# Square, wide and tall; several of one shape; odd sizes; more than one chunk.
SHAPES = [(32, 32), (32, 32), (16, 48), (48, 16), (48, 16), (7, 5), (7, 5), (131, 197)]


def torch_muon(matrices, **settings):
    return torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **SETTINGS | settings)


def assert_moved_alike(ours, theirs, start):
    """Two sums in bf16 that round differently anywhere end about 2% apart."""
    for one, other, first in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() <= 0.03 * (other - first).norm(), one.shape


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("momentum", [0.95, 0.5])
def test_five_updates_follow_torch_with_clipping_loss_scale_skipped_steps_and_unused_matrices(
    device, precision, momentum
):
    ours = Bag([torch.randn(shape, device=device) / 4 for shape in SHAPES])
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    optimizer = {"name": "muon", "momentum": momentum, **SETTINGS}
    trainer = initialize(ours, {"device": device, "precision": precision, "optimizer": optimizer})
    reference = torch_muon(list(theirs), momentum=momentum)
    for step in range(5):
        gradients = [torch.randn(shape) * (0.002, 0.2)[step % 2] for shape in SHAPES]
        gradients[1] = None if step == 2 else gradients[1]
        assert trainer.train_step(ours, [torch.full(shape, torch.inf) for shape in SHAPES]).result().skipped
        trainer.train_step(ours, gradients, weight=3)
        reference.zero_grad()
        theirs(gradients).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        reference.step()
    assert_moved_alike(ours, theirs, start)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_stacked_matrices_count_apart_and_all_else_takes_adamw(device, activation):
    layer = create_layer({"hidden_size": 16, "heads": 2, "intermediate_size": 24, "activation": activation})
    parts = {"words": nn.Embedding(20, 16), "layer": layer, "out": nn.Linear(16, 20), "classifier": nn.Linear(16, 3)}
    model = nn.ModuleDict(parts).to(device)
    model.out.weight = model.words.weight
    twin = copy.deepcopy(model)
    gradients = {name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}
    blocks = {"attn_qkvw": 3, "attn_ow": 1, "inter_w": 1 + (activation == "swiglu"), "output_w": 1}
    start = [part.detach().clone() for name, n in blocks.items() for part in getattr(layer, name).chunk(n)]
    for each, rule in ((model, "muon"), (twin, "adamw")):
        trainer = initialize(
            each, {"device": device, "gradient_clipping": None, "optimizer": {"name": rule, **SETTINGS}}
        )
        trainer.train_step(lambda m: sum((p * gradients[name]).sum() for name, p in m.named_parameters()), each)

    theirs = [nn.Parameter(part.clone()) for part in start]
    pieces = [piece for name, n in blocks.items() for piece in gradients[f"layer.{name}"].chunk(n)]
    for part, gradient in zip(theirs, pieces, strict=True):
        part.grad = gradient
    torch_muon(theirs).step()
    assert_moved_alike([part for name, n in blocks.items() for part in getattr(layer, name).chunk(n)], theirs, start)
    for name, parameter in model.named_parameters():
        if name.removeprefix("layer.") not in blocks:
            torch.testing.assert_close(parameter, twin.get_parameter(name))


def test_a_larger_q_is_one_matrix_beside_grouped_k_and_v(device):
    layer = create_layer({"hidden_size": 16, "heads": 4, "kv_heads": 1, "head_size": 8}).to(device)
    gradient, rows = torch.randn_like(layer.attn_qkvw), [32, 8, 8]
    start = [part.detach().clone() for part in layer.attn_qkvw.split(rows)]
    settings = {"device": device, "gradient_clipping": None, "optimizer": {"name": "muon", **SETTINGS}}
    initialize(layer, settings).train_step(lambda: (layer.attn_qkvw * gradient).sum())
    theirs = [nn.Parameter(part.clone()) for part in start]
    for part, piece in zip(theirs, gradient.split(rows), strict=True):
        part.grad = piece
    torch_muon(theirs).step()
    assert_moved_alike(layer.attn_qkvw.split(rows), theirs, start)


def test_a_gradient_of_zeros_only_decays(device):
    bag = Bag([torch.ones(4, 4)])
    trainer = initialize(bag, {"device": device, "optimizer": {"name": "muon", "lr": 0.5, "weight_decay": 1}})
    trainer.train_step(bag, [torch.zeros(4, 4)])
    assert (bag[0] == 0.5).all()


def test_cutting_the_matrices_of_a_shape_into_batches_changes_nothing(monkeypatch):
    whole = toy_trainer(optimizer={"name": "muon"})
    monkeypatch.setattr("bert_engine.runtime.optimizers.muon._MOST_ELEMENTS", 64)
    cut = toy_trainer(optimizer={"name": "muon"})
    assert train(cut, 3) == train(whole, 3)
    assert_identical(weights(cut), weights(whole))


@pytest.mark.parametrize("graph", [False, True])
def test_batches_side_by_side_give_the_bits_of_one_after_another(device, graph, monkeypatch):
    shapes = [(384, 384), (384, 576), (576, 384), (264, 264), (32, 48)] * (6 if device.type == "cuda" else 1)
    start = [torch.randn(shape, device=device) for shape in shapes]
    steps, results, waves = [[torch.randn_like(one) for one in start] for _ in range(4)], [], muon._waves
    for streams in (1, 3):
        monkeypatch.setattr(muon, "_waves", lambda batches, _, streams=streams: waves(batches, streams))
        bag = Bag([one.clone() for one in start])
        trainer = initialize(bag, {"device": device, "optimizer": {"name": "muon", **SETTINGS}})
        for gradients in steps:
            trainer.train_step(bag, gradients, graph=graph)
        results.append(weights(trainer))
    assert_identical(*results)
    assert not any(torch.equal(one, first) for one, first in zip(bag, start, strict=True))


def test_batches_that_run_side_by_side_take_at_most_the_scratch_of_two_full_ones():
    batches = [torch.empty(int(share * muon._MOST_ELEMENTS), device="meta") for share in [1] * 3 + [0.25] * 6 + [3]]
    assert list(map(len, muon._waves(batches, 3))) == [2, 3, 3, 1, 1]


def test_it_keeps_one_moment_and_refuses_the_state_of_another_rule(tmp_path):
    toy_trainer(optimizer={"name": "muon"}).save_checkpoint(tmp_path)
    saved = checkpoint.read_tensors(tmp_path, checkpoint.read_manifest(tmp_path), "optimizer")
    assert "mean/first.weight" in saved and "variance/first.weight" not in saved
    other = toy_trainer(optimizer={"name": "muon", "groups": [{"match": "first.*", "name": "adamw"}]})
    with pytest.raises(UserError, match=r"first\.weight does not take muon, but did"):
        other.load_checkpoint(tmp_path)


@pytest.mark.parametrize("sizes", [(3, 64, 128, 32), (2, 5, 7, 3), (1, 8, 1, 8)])
@pytest.mark.parametrize("transposed", ["", "a", "b"])
def test_the_batched_product_is_that_of_fp32_rounded(device, sizes, transposed):
    count, rows, inner, columns = sizes
    shapes = {"a": (rows, inner), "b": (inner, columns), "addend": (rows, columns)}
    given = {name: torch.randn(count, *shape, device=device).bfloat16() for name, shape in shapes.items()}
    if transposed:
        given[transposed] = given[transposed].mT.contiguous().mT
    extension().batched_product(output := torch.empty_like(given["addend"]), **given, alpha=2, beta=-3)
    exact = 2 * given["a"].double() @ given["b"].double() - 3 * given["addend"].double()
    torch.testing.assert_close(output.double(), exact, rtol=2**-8, atol=1e-4)
