"""The models that a run writes, as transformers, `export` and `fill-mask` read them."""

import json
import re

import pytest
import torch
import transformers

from bert_engine.cli import main
from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.models.config import EncoderConfig
from bert_engine.models.heads.masked_lm import Bert
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.runtime.checkpoint import read_weights

TEXT = "ba be [MASK] bo da ."


def trained_model(run):
    """From the checkpoint, so that no part of the export is taken on trust."""
    state = read_weights(run.output / "checkpoints/step-00000006")
    config = Pretrained.find(run.output).config
    model = Bert(EncoderConfig(**vars(config) | {"next_sentence": "pooler.weight" in state}))
    model.load_state_dict(state)
    return model.eval()


@pytest.mark.parametrize(
    ("settings", "architecture"),
    [
        ({}, "BertForMaskedLM"),
        ({"data.tokenizer": None, "data.vocab_size": 60, "model.activation": "gelu_tanh"}, "BertForMaskedLM"),
        ({"model.next_sentence": True, "data.whole_word_mask": True}, "BertForPreTraining"),
        ({"model.pre_layer_norm": True, "engine.precision": "bf16"}, "MegatronBertForMaskedLM"),
        ({"model.pre_layer_norm": True, "model.next_sentence": True}, "MegatronBertForPreTraining"),
    ],
)
def test_transformers_loads_the_model_whole_and_gives_our_logits(new_run, settings, architecture):
    run = new_run(**settings, **{"engine.optimizer.lr": 0.05}).finish()
    folder = run.output / "model"
    assert json.loads((folder / "config.json").read_text())["architectures"] == [architecture]
    _, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())

    theirs, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    ids, ours = inputs["input_ids"], trained_model(run)
    assert not report["missing_keys"]
    assert ids[0].tolist() == load_tokenizer(folder).encode_prompt(TEXT)
    torch.testing.assert_close(theirs(**inputs).logits[0], ours.logits(ids, torch.arange(ids.numel())))

    assert theirs.get_output_embeddings().weight is theirs.get_input_embeddings().weight
    assert theirs.bert.encoder.layer[0].attention.self.query.bias.any()
    size = load_tokenizer(folder).vocab_size
    assert theirs.config.vocab_size == size < len(ours.words)
    assert not ours.words[size:].any() and not ours.word_bias[size:].any()


@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_a_model_that_transformers_lacks_gets_a_notice_and_our_own_layout(new_run, capsys, pre_layer_norm):
    run = new_run(**{"model.activation": "swiglu", "model.pre_layer_norm": pre_layer_norm}).finish()
    shown = capsys.readouterr().out
    assert shown.index("own layout") < shown.index("step 1/6")
    assert main(["fill-mask", str(run.output), TEXT]) == 0
    later = new_run("later", **{"model.init_from": run.output}).finish()
    assert later.values("valid_loss")[0] == run.values("valid_loss")[-1]


def test_export_makes_a_model_of_any_kept_checkpoint(new_run, capsys, tmp_path):
    constant = {"engine.schedule": "{name: constant, warmup_ratio: 0}"}
    run, shorter = new_run(**constant).finish(), new_run("shorter", **constant).finish(**{"train.steps": 4})
    capsys.readouterr()
    assert main(["export", str(run.output), "--step", "4"]) == 0
    assert capsys.readouterr().out == f"{run.output / 'model-4'}\n"
    assert main(["export", str(run.output), "--output", str(tmp_path / "new/last")]) == 0
    for exported, expected in ((run.output / "model-4", shorter), (tmp_path / "new/last", run)):
        assert sorted(exported.iterdir()) == sorted(exported / path.name for path in run.output.glob("model/*"))
        torch.testing.assert_close(Pretrained.find(exported).read_weights(), expected.weights(), rtol=0, atol=0)

    for arguments, message in (
        ([run.output, "--step", 3], "keeps those of 2, 4, 6"),
        ([tmp_path], "there is no checkpoint"),
        ([run.output, "--output", tmp_path], "did not write"),
        ([run.output, "--output", shorter.output / "model"], "holds a model already"),
    ):
        assert main(["export", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err


def test_fill_mask_shows_the_guesses_of_transformers_pipeline(new_run, capsys):
    folder = new_run(**{"engine.optimizer.lr": 0.05}).finish().output / "model"
    capsys.readouterr()
    assert main(["fill-mask", str(folder), TEXT, "<mask> fa [MASK]", "--top", "3"]) == 0
    lines = capsys.readouterr().out.splitlines()
    expected = transformers.pipeline("fill-mask", model=str(folder), top_k=3, device="cpu")(TEXT)
    assert re.findall(r"(\S+) (\S+%)", lines[1]) == [(one["token_str"], f"{one['score']:.1%}") for one in expected]
    assert len(lines) == 5

    refused = {"ba be": "needs a [MASK]", "[MASK]" + " ba" * 30: "takes up to 24 tokens", "\udcff [MASK]": "UTF-8"}
    for text, message in refused.items():
        assert main(["fill-mask", str(folder), text]) == 1
        assert message in capsys.readouterr().err
