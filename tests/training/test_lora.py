"""`model.lora` in a run."""

import shutil

import peft
import pytest
import torch
import transformers

from bert_engine.cli import main
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.runtime.checkpoint import read_weights
from tests.training.runs import assert_same_run, before_step, save_source, stop, transformers_loss


@pytest.fixture
def lora_run(new_run, corpus, tmp_path):
    settings = {"model.init_from": save_source(tmp_path, corpus, "BertForMaskedLM"), "engine.optimizer.lr": 0.03}
    settings |= {"model.lora": "{rank: 2, alpha: 3, dropout: 0.1}", "data.tokenizer": None}
    return lambda name="run", **more: new_run(name, **settings | more)


def test_the_adapter_in_peft_and_the_merged_model_are_what_was_trained(lora_run, capsys):
    run = lora_run().finish()
    assert " of " in next(line for line in capsys.readouterr().out.splitlines() if "parameters" in line)
    assert run.values("valid_loss")[-1] == pytest.approx(transformers_loss(run.output / "model", run), abs=1e-5)
    assert not (run.output / "model/frozen.safetensors").exists()

    merged = transformers.AutoModelForMaskedLM.from_pretrained(run.output / "model")
    source = peft.PeftConfig.from_pretrained(run.output / "adapter").base_model_name_or_path
    base, ids = transformers.AutoModelForMaskedLM.from_pretrained(source), torch.arange(5, 20)[None]
    before = base.bert(ids).last_hidden_state
    adapted = peft.PeftModel.from_pretrained(base, run.output / "adapter").eval()
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)
    assert (merged.bert(ids).last_hidden_state - before).abs().max() > 0.01


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_checkpoint_has_no_frozen_weight_and_needs_no_source(lora_run, monkeypatch, capsys, device, precision):
    settings, types = {"engine.precision": precision, "engine.device": device.type}, []
    unbroken, run = lora_run("unbroken", **settings).finish(), stop(lora_run(**settings), monkeypatch, micro_batch=4)
    source = Pretrained.find(run.settings["model.init_from"]).read_weights()
    shutil.rmtree(run.settings["model.init_from"])
    assert "model.lora.rank was 2" in run.refusal(capsys, **{"model.lora": None})
    saved = read_weights(run.output / f"checkpoints/step-{run.checkpoints()[-1]:08}")
    assert all(".lora." in name or "head" in name for name in saved)
    assert main(["export", str(run.output)]) == 0

    before_step(monkeypatch, lambda trainer: types.append(trainer.module.layers[0].inter_w.dtype))
    assert_same_run(run.finish(), unbroken)
    assert set(types) == {torch.bfloat16 if precision == "bf16" else torch.float32}
    name = "bert.encoder.layer.0.output.dense.bias"
    assert run.weights()[name].equal(source[name])


def test_what_lora_cannot_train_or_would_overwrite_is_refused(lora_run, capsys):
    run = lora_run()
    assert "needs model.init_from" in run.refusal(capsys, **{"model.init_from": None})
    assert "with model.lora" in run.refusal(capsys, **{"data.seq_length": 25})
    (run.output / "adapter").mkdir(parents=True)
    (run.output / "adapter/adapter_config.json").write_text("mine")
    assert "did not write" in run.refusal(capsys)


def test_other_weights_in_the_source_s_folder_are_refused_and_a_moved_one_is_followed(
    lora_run, corpus, tmp_path, monkeypatch, capsys
):
    run = stop(lora_run(), monkeypatch, micro_batch=4)
    moved = run.settings["model.init_from"].rename(tmp_path / "moved")
    save_source(tmp_path, corpus, "BertForMaskedLM")
    assert "holds other weights than when it began, and the run's adapter" in run.refusal(capsys)
    run.finish(**{"model.init_from": moved})
    assert peft.PeftConfig.from_pretrained(run.output / "adapter").base_model_name_or_path == str(moved)
