"""Pretraining a ModernBERT, from nothing and from a published layout."""

import json

import pytest
import transformers

from bert_engine.cli import main
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.tasks import load_config
from tests.training.runs import assert_same_run, save_source, stop, transformers_loss

MODERN = {"model.family": "modernbert", "model.window": 3, "model.num_hidden_layers": 3, "model.global_every": 2}


def test_the_family_brings_its_defaults_and_the_model_is_transformers_own(new_run, capsys):
    run = new_run(**MODERN, **{"model.local_rotary_theta": 100, "engine.optimizer.lr": 0.03}).finish()
    model = load_config(run.output / "config.yaml").model
    assert (model.activation, model.pre_layer_norm, model.intermediate_size) == ("geglu", True, 24)
    assert (model.hidden_dropout_ratio, model.rotary_theta, model.local_rotary_theta) == (0, 160_000, 100)

    theirs, report = transformers.AutoModelForMaskedLM.from_pretrained(run.output / "model", output_loading_info=True)
    assert type(theirs).__name__ == "ModernBertForMaskedLM" and not any(report.values())
    assert theirs.config.layer_types == ["full_attention", "sliding_attention", "full_attention"]
    assert run.values("valid_loss")[-1] == pytest.approx(transformers_loss(run.output / "model", run), abs=1e-5)

    capsys.readouterr()
    assert main(["fill-mask", str(run.output), "ba be [MASK] bo", "--top", "1"]) == 0
    best = transformers.pipeline("fill-mask", model=str(run.output / "model"), device="cpu")("ba be [MASK] bo")[0]
    assert capsys.readouterr().out.splitlines()[1] == f"  {best['token_str']} {best['score']:.1%}"


def test_a_stopped_run_goes_on_exactly_and_its_config_yaml_repeats_it(new_run, monkeypatch, device):
    settings = MODERN | {"model.attn_dropout_ratio": 0.1, "model.hidden_dropout_ratio": 0.1}
    settings |= {"engine.device": device.type, "train.micro_batch_size": 3}
    run, again = stop(new_run(**settings), monkeypatch, micro_batch=11).finish(), new_run("again")
    assert main(["pretrain", str(run.output / "config.yaml"), f"output={again.output}"]) == 0
    assert_same_run(run, again)


@pytest.mark.parametrize("name", ["modernbert-base", "modernbert-large", "speedrun"])
def test_a_shipped_config_trains_at_a_small_size(new_run, name):
    run = new_run(**{"model.hidden_size": 32, "model.heads": 2, "model.num_hidden_layers": 1, "engine.device": "cpu"})
    run.config = name
    run.finish(**{"data.seq_length": 600 if "modern" in name else 32, "train.steps": 3, "train.batch_size": 4})
    assert Pretrained.find(run.output).config.family == "modernbert"
    train = load_config(run.output / "config.yaml").train
    assert (train.batch_size, train.micro_batch_size) == (4, 3 if "modern" in name else 64)
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


@pytest.mark.parametrize(
    "variant",
    [
        {"global_attn_every_n_layers": 3, "global_rope_theta": 500.0, "local_rope_theta": 50.0},
        {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "embedding_dropout": 0.1},
        {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "decoder_bias": False},
    ],
)
def test_continue_starts_at_transformers_loss_and_keeps_what_the_source_has(new_run, corpus, tmp_path, variant):
    ids = {"cls_token_id": 2, "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3}
    sizes = {"num_hidden_layers": 3, "local_attention": 6, "max_position_embeddings": 64}
    folder = save_source(tmp_path, corpus, "ModernBertForMaskedLM", **ids, **sizes, **variant)
    if "global_rope_theta" in variant:  # as the published files spell it
        settings = json.loads((folder / "config.json").read_text())
        del settings["layer_types"], settings["rope_parameters"]
        (folder / "config.json").write_text(json.dumps(settings | variant))
    run = new_run(**{"model.init_from": folder, "data.tokenizer": None, "engine.device": "cpu"})
    run.config = "continue"
    run.finish(**{"train.steps": 2}).finish(**{"train.steps": 3})
    assert run.values("valid_loss")[0] == pytest.approx(transformers_loss(folder, run), abs=1e-5)
    assert run.values("valid_loss")[-1] == pytest.approx(transformers_loss(run.output / "model", run), abs=1e-5)
    assert Pretrained.find(run.output).config == Pretrained.find(folder).config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.window": 8}, "model.window needs model.family modernbert"),
        (MODERN | {"model.activation": "relu"}, "model.activation must be geglu"),
        (MODERN | {"model.hidden_size": 30, "model.heads": 2}, "multiple of 2 x model.heads = 4"),
        (MODERN | {"model.next_sentence": True}, "model.next_sentence needs model.family bert"),
    ],
)
def test_what_the_family_cannot_have_is_refused_before_tokenizing(new_run, capsys, settings, message):
    run = new_run(**settings)
    assert message in run.refusal(capsys) and not run.output.exists()
