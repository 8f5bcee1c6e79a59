"""Continued pretraining."""

import functools
import json
import shutil

import pytest
import transformers

from bert_engine.cli import main
from bert_engine.tasks import load_config
from tests.training.runs import WORDS, save_source, serve_as_hub, transformers_loss


@pytest.fixture
def source(tmp_path, corpus):
    return functools.partial(save_source, tmp_path, corpus)


@pytest.mark.parametrize(
    "name", ["BertForMaskedLM", "BertForPreTraining", "RobertaForMaskedLM", "XLMRobertaForMaskedLM"]
)
def test_a_run_starts_at_transformers_loss_and_ends_as_the_same_architecture(new_run, source, name):
    folder = source(name)
    run = new_run(**{"model.init_from": folder, "data.tokenizer": None, "model.hidden_dropout_ratio": 0.2}).finish()
    assert run.series("valid_loss")[0] == (0, pytest.approx(transformers_loss(folder, run), abs=1e-5))
    assert run.values("valid_loss")[-1] == pytest.approx(transformers_loss(run.output / "model", run), abs=1e-5)

    model, report = getattr(transformers, name).from_pretrained(run.output / "model", output_loading_info=True)
    assert not any(report.values())
    assert (model.config.architectures, model.config.hidden_dropout_prob) == ([name], 0.2)
    assert load_config(run.output / "config.yaml").model.intermediate_size == 40


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_published_model_starts_at_transformers_loss(new_run, tmp_path, name):
    text = "The committee met on Tuesday, and agreed that the old bridge over the river should be closed for repairs."
    (tmp_path / "valid.txt").write_text(f"{text} It had stood for a hundred years.\n\nNobody spoke against it. {text}")
    run = new_run(**{"model.init_from": name, "data.tokenizer": None, "data.valid": tmp_path / "valid.txt"})
    run.config = "continue"
    run.finish(**{"data.seq_length": 32, "train.steps": 1, "train.batch_size": 1, "engine.precision": "fp32"})
    assert run.values("valid_loss")[0] == pytest.approx(transformers_loss(name, run), abs=1e-4)
    shutil.rmtree(run.output)  # two gigabytes


def test_an_embedding_model_gets_a_head_and_keeps_its_pooler_and_its_modules(new_run, source, capsys):
    folder = source("BertModel")
    modules = [{"idx": 0, "path": ""}, {"idx": 1, "path": "1_Pooling"}, {"idx": 2, "path": "2_Normalize"}]
    files = {"modules.json": modules, "sentence_bert_config.json": {"max_seq_length": 9}, "1_Pooling/config.json": {}}
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    run = new_run(**{"model.init_from": folder}).finish()
    assert "has no masked-LM head" in capsys.readouterr().out

    assert {name: json.loads((run.output / "model" / name).read_text()) for name in files} == files
    before, after = (transformers.AutoModel.from_pretrained(path) for path in (folder, run.output / "model"))
    assert after.pooler.dense.weight.equal(before.pooler.dense.weight)
    assert not after.embeddings.word_embeddings.weight.equal(before.embeddings.word_embeddings.weight)


def test_a_second_phase_goes_on_from_an_earlier_run_with_both_heads(new_run):
    first = new_run("first", **{"model.next_sentence": True}).finish()
    second = new_run("second", **{"model.next_sentence": True, "model.init_from": first.output}).finish()
    assert second.records("valid_loss")[0] == first.records("valid_loss")[-1] | {"step": 0, "seconds": 0}


def test_what_conflicts_with_the_source_is_refused_by_key(new_run, source, capsys, tmp_path):
    other = tmp_path / "vocab.txt"
    other.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    run = new_run(**{"model.init_from": source("RobertaForMaskedLM")})
    conflicts = {"model.hidden_size": 32, "model.pre_layer_norm": True, "model.activation": "relu"}
    conflicts |= {"model.next_sentence": True, "model.window": 8, "model.family": "modernbert", "data.tokenizer": other}
    for key, value in (conflicts | {"model.init_from": tmp_path / "nothing"}).items():
        assert key in run.refusal(capsys, **{key: value})
    assert not (run.output / "cache").exists()


def test_a_source_without_a_tokenizer_needs_one_named(new_run, source, capsys):
    folder = source("BertForMaskedLM")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    run = new_run(**{"model.init_from": folder})
    assert "name its tokenizer as data.tokenizer" in run.refusal(capsys, **{"data.tokenizer": None})
    assert run.finish().checkpoints()[-1] == 6


def test_the_source_may_move_or_vanish_once_the_run_has_begun_but_not_change(new_run, source, capsys, tmp_path):
    folder = source("BertForMaskedLM")
    run = new_run(**{"model.init_from": folder, "data.tokenizer": None}).finish()
    moved = folder.rename(tmp_path / "moved")
    run.finish(**{"train.steps": 7})
    assert run.finish(**{"train.steps": 8, "model.init_from": moved}).checkpoints()[-1] == 8
    assert "another model" in run.refusal(capsys, **{"train.steps": 9, "model.init_from": source("BertForMaskedLM")})


def test_the_tables_grow_for_longer_rows_and_added_tokens(new_run, source, capsys, tmp_path):
    folder = source("RobertaForMaskedLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"added{number}" for number in range(9)])
    tokenizer.save_pretrained(tmp_path / "larger")
    run = new_run(**{"model.init_from": folder, "data.tokenizer": tmp_path / "larger", "data.seq_length": 40})
    run.config = "continue"
    run.finish(**{"train.steps": 2, "engine.device": "cpu"}).finish(**{"train.steps": 3, "engine.device": "cpu"})
    shown = capsys.readouterr().out
    assert "from 24 to 40 positions" in shown and "from 50 to 55 tokens" in shown
    assert run.values("valid_loss")[-1] == pytest.approx(transformers_loss(run.output / "model", run), abs=1e-5)


def test_prepare_fetches_all_that_the_run_then_needs_of_the_hub(new_run, source, monkeypatch, tmp_path):
    go_offline = serve_as_hub(monkeypatch, source("BertForMaskedLM"), tmp_path / "fetched")
    run = new_run(**{"model.init_from": "someone/model", "data.tokenizer": None})
    assert main(run.arguments("prepare")) == 0
    go_offline()
    assert run.finish().checkpoints()[-1] == 6
