"""`engine.precision: fp8`, in the Engine and in runs."""

import pytest
import torch
import transformers

import bert_engine
from bert_engine.cli import main
from bert_engine.ops.amp import fp8_copies
from tests.layer.fp8_products import E4M3, rounded
from tests.layer.reference import MODERN, assert_identical, make_layer
from tests.runtime.edits import TRACEABLE_EDITS, UNTRACEABLE_EDITS
from tests.training.runs import WORDS, assert_same_run, save_source, stop

pytestmark = pytest.mark.usefixtures("small_fp8")
FP8 = {"engine.precision": "fp8", "model.intermediate_size": 32}


def trained(device, graph=None, **settings):
    torch.manual_seed(0)
    model = torch.nn.Sequential(make_layer(dropout=0.1), make_layer(**MODERN))
    trainer = bert_engine.initialize(model, {"device": str(device), **settings})
    for x in torch.randn(3, 2, 40, 128):
        trainer.accumulate(lambda x: model(x).square().mean(), x[:1], graph=graph and "first")
        trainer.train_step(lambda x: model(x).square().mean(), x[1:], graph=graph and "second")
    return trainer


def weights_of(trainer):
    return list(trainer.module.parameters())


def test_graphs_and_recompute_change_no_bit(device):
    plain = weights_of(trained(device, precision="fp8"))
    assert_identical(weights_of(trained(device, graph=True, precision="fp8")), plain)
    assert_identical(weights_of(trained(device, precision="fp8", gradient_checkpointing=True)), plain)
    assert not torch.equal(weights_of(trained(device, precision="bf16"))[0], plain[0])
    assert {weight.dtype for weight in plain} == {torch.float32}


@pytest.mark.parametrize("rule", ["adamw", "lamb", "muon"])
def test_the_optimizer_writes_the_weights_that_a_layer_would_round(device, rule):
    """At this rate the scales change from step to step. One weight is frozen, and the last step is skipped."""
    layer = make_layer(hidden_size=48, heads=3, **{**MODERN, "intermediate_size": 208})
    layer.attn_ow.requires_grad_(False)
    trainer = bert_engine.initialize(
        layer, {"device": str(device), "precision": "fp8", "optimizer": {"name": rule, "lr": 1}}
    )
    matrices, x, scales = [p for p in layer.parameters() if p.dim() == 2], torch.randn(2, 40, 48, device=device), set()
    for factor in (1, 1, 1, 1, torch.nan):
        trainer.owns_weights = True
        trainer.train_step(lambda x, factor=factor: layer(x).square().mean() * factor, x)
        copies = trainer.preview(lambda: [*fp8_copies(matrices, [1] * 4), layer(x)])
        for matrix, (values, (scale, *_)) in zip(matrices, copies, strict=False):
            assert torch.equal(values.view(E4M3).double() * scale, rounded(matrix.bfloat16(), E4M3, by_row=False))
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            assert torch.equal(copies[-1], layer(x))
        scales.add(scale.item())
    assert len(scales) > 1


def swapped_bert():
    sizes = {"hidden_size": 112, "num_attention_heads": 2, "intermediate_size": 128, "num_hidden_layers": 2}
    return bert_engine.replace_layers(transformers.BertModel(transformers.BertConfig(**sizes, initializer_range=0.1)))


def pieces_of(layer):
    return [getattr(layer.attention.self, name).weight for name in ("query", "key", "value")]


def assert_copies_change_nothing(trainer, ids):
    with torch.no_grad(), torch.autocast(ids.device.type, torch.bfloat16):
        unlent = trainer.module.eval()(ids)[0]
    assert torch.equal(trainer.preview(trainer.module, ids)[0], unlent)


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize("frozen", [0, 1, 3], ids=["trained", "one frozen in bf16", "all frozen in bf16"])
def test_separate_q_k_and_v_share_one_copy(device, rule, frozen):
    """The frozen ones come first in the optimizer's table, and the largest value moves between the three."""
    model, ids = swapped_bert(), torch.randint(1000, (2, 30), device=device)
    pieces = pieces_of(model.encoder.layer[1])
    for piece in pieces[3 - frozen :]:
        piece.requires_grad_(False).data = piece.data.bfloat16()
    trainer = bert_engine.initialize(
        model, {"device": str(device), "precision": "fp8", "optimizer": {"name": rule, "lr": 0.3}}
    )
    trainer.owns_weights = True
    for piece in pieces:
        with torch.no_grad():
            piece[5, 7] = 3 * torch.cat(pieces).abs().max()
        trainer.train_step(lambda ids: model(ids)[0][..., 0].mean(), ids)
        ((values, (scale, *_)),) = trainer.preview(fp8_copies, pieces, [3])
        assert torch.equal(values.view(E4M3).double() * scale, rounded(torch.cat(pieces).bfloat16(), E4M3, False))
    assert_copies_change_nothing(trainer, ids)
    assert sum(piece.dtype == torch.bfloat16 for piece in pieces) == frozen


@pytest.mark.parametrize(("owner", "name"), [(0, "key"), (1, "query"), (1, "value")])
def test_a_tied_matrix_is_not_taken_for_the_stack_that_it_lies_in(device, owner, name):
    model = swapped_bert()
    first, other = (model.encoder.layer[index].attention.self for index in (0, owner))
    getattr(other, name).weight = first.query.weight
    trainer = bert_engine.initialize(model, {"device": str(device), "precision": "fp8"})
    assert_copies_change_nothing(trainer, torch.randint(1000, (2, 30), device=device))


EDITS = TRACEABLE_EDITS | UNTRACEABLE_EDITS | {"frozen": lambda layer, weight: weight.requires_grad_(False).mul_(40)}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen in bf16"])
def test_an_edited_weight_reaches_its_fp8_copy(device, edit, frozen):
    layer, x = make_layer(**MODERN), torch.randn(2, 40, 128, device=device)
    if frozen:
        layer.attn_ow.requires_grad_(False).data = layer.attn_ow.data.bfloat16()
    trainer = bert_engine.initialize(layer, {"device": str(device), "precision": "fp8"})
    trainer.train_step(lambda x: layer(x).square().mean(), x)
    before = trainer.preview(layer, x)
    EDITS[edit](layer, layer.attn_ow)
    after = trainer.preview(layer, x)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(after, layer(x)) and not torch.equal(after, before)


@pytest.mark.parametrize(("first", "second"), [("fp8", "bf16"), ("bf16", "fp8")])
def test_a_checkpoint_and_a_module_move_between_precisions(tmp_path, first, second):
    trainer = trained("cpu", precision=first)
    trainer.save_checkpoint(tmp_path / "checkpoint")
    other = trained("cpu", precision=second)
    other.load_checkpoint(tmp_path / "checkpoint")
    assert_identical(weights_of(other), weights_of(trainer))
    again = bert_engine.initialize(trainer.module, {"device": "cpu", "precision": second})
    assert [layer.config.fp8 for layer in again.module] == [second == "fp8"] * 2


def test_a_module_without_our_layers_is_told():
    with pytest.warns(UserWarning, match="fp8 is bf16 here"):
        bert_engine.initialize(torch.nn.Linear(16, 16), {"device": "cpu", "precision": "fp8"})


def test_a_swapped_model_takes_fp8(device):
    model, ids = swapped_bert().to(device).eval(), torch.randint(1000, (2, 30), device=device)
    with torch.autocast(device.type, torch.bfloat16):
        half, fp8 = (bert_engine.replace_layers(model, fp8=on)(ids).last_hidden_state.float() for on in (False, True))
    assert 0.01 < (fp8 - half).norm() / half.norm() < 0.1


def test_a_swapped_model_sees_a_hook_that_edits_a_layers_output_without_a_trace(device):
    model = bert_engine.replace_layers(swapped_bert().to(device).eval(), fp8=True)
    ids, outputs = torch.randint(1000, (2, 30), device=device), []
    for hook in (lambda _, __, output: output * 2, lambda _, __, output: (output.data.mul_(2), None)[1]):
        with model.encoder.layer[0].register_forward_hook(hook), torch.autocast(device.type, torch.bfloat16):
            outputs.append(model(ids)[0])
    assert torch.equal(*outputs)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_stopped_run_goes_on_bit_for_bit(new_run, monkeypatch, device, family):
    settings = {**FP8, "model.family": family, "engine.device": device.type}
    whole = new_run("whole", **settings).finish()
    assert_same_run(stop(new_run(**settings), monkeypatch, micro_batch=4).finish(), whole)
    assert set(whole.values("skipped_steps")) == {0}
    assert {weight.dtype for weight in whole.weights().values()} == {torch.float32}
    in_fp8, in_bf16 = whole.values("valid_loss"), whole.values("valid_loss_bf16")
    assert in_fp8 != in_bf16 and in_fp8 == pytest.approx(in_bf16, rel=0.01)


def test_a_run_may_go_on_in_bf16_but_not_in_fp32(new_run, monkeypatch, capsys):
    run = stop(new_run(**FP8), monkeypatch, micro_batch=4)
    assert "engine.precision was fp8" in run.refusal(capsys, **{"engine.precision": "fp32"})
    assert run.finish(**{"engine.precision": "bf16"}).series("loss")[-1][0] == 6


def test_two_processes_learn_as_one(new_run):
    settings = {**FP8, "model.attn_dropout_ratio": 0, "model.hidden_dropout_ratio": 0, "train.micro_batch_size": 4}
    one, two = new_run("one", **settings).finish(), new_run("two", **settings)
    assert two.start(processes=2).wait() == 0
    assert two.values("loss") == pytest.approx(one.values("loss"), rel=1e-3)


@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
def test_fine_tuning_and_evaluate_take_it(tmp_path, corpus, capsys, lora):
    source, table = save_source(tmp_path, corpus, "BertModel", intermediate_size=32), tmp_path / "rows.csv"
    table.write_text(
        "text,label\n" + "".join(f"ba be bi {word},first\nko la le {word},second\n" for word in WORDS[:20])
    )
    keys = [f"model.init_from={source}", f"data.train={table}", f"output={tmp_path / 'run'}", f"model.lora={lora}"]
    keys += ["engine.precision=fp8", "engine.device=cpu", "engine.optimizer.lr=1e-2", "train.steps=20"]
    assert main(["finetune", "classify", *keys, "data.seq_length=24"]) == 0
    assert main(["evaluate", str(tmp_path / "run"), str(table), "engine.precision=fp8", "engine.device=cpu"]) == 0
    assert '"accuracy": 1.0' in capsys.readouterr().out.splitlines()[-1]
