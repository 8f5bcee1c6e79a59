"""Whole runs on what only the data path knows of."""

import shutil

import pytest
from transformers import AutoModelForMaskedLM, AutoTokenizer

import bert_engine
from tests.data.samples import write
from tests.training.runs import Run, assert_same_run, write_corpus


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    monkeypatch.setattr("bert_engine.training.logging.plot.Plot.draw", lambda self: None)
    corpus = write_corpus(tmp_path)
    return lambda name, **settings: Run(corpus, tmp_path / name, settings)


def test_a_mixture_resumes_exactly(new_run, tmp_path, capsys):
    sources = f"[{tmp_path / 'train.txt'}, {write(tmp_path / 'other.txt', ['ba be bi bo .', 'do di de .'])}]"
    settings = {"data.train": sources, "data.weights": "[1, 2]"}
    whole, broken = new_run("whole", **settings).finish(), new_run("broken", **settings).finish()
    for folder in ("model", "cache", "checkpoints/step-00000006"):
        shutil.rmtree(broken.output / folder)
    assert "data.weights" in broken.refusal(capsys, **{"data.weights": "[2, 1]"})
    assert_same_run(broken.finish(), whole)


def test_tables_in_memory_train_as_their_file_does(new_run, tmp_path):
    datasets = pytest.importorskip("datasets")
    pandas = pytest.importorskip("pandas")
    texts = (tmp_path / "train.txt").read_text().split("\n\n")
    expected = new_run("file").finish()
    data_set = datasets.Dataset.from_dict({"text": texts})
    tables = [data_set, datasets.DatasetDict(train=data_set, test=data_set), pandas.DataFrame({"text": texts})]
    for number, table in enumerate(tables):
        run = new_run(f"memory{number}")
        bert_engine.train(run.config, run.settings | {"data.train": table})
        assert_same_run(run, expected)


def test_a_modernbert_learns_proteins_and_exports_their_tokenizer(new_run, tmp_path):
    write(tmp_path / "esm" / "vocab.txt", ["\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"MKTAY", "<mask>"])])
    write(tmp_path / "esm" / "tokenizer_config.json", ['{"tokenizer_class": "EsmTokenizer"}'])
    proteins = write(tmp_path / "proteins.txt", ["MKTAY" * length for length in range(1, 40)])
    settings = {"data.train": proteins, "data.valid": None, "data.tokenizer": tmp_path / "esm"}
    model = new_run("run", **settings, **{"model.family": "modernbert", "data.whole_word_mask": True}).finish().output
    inputs = AutoTokenizer.from_pretrained(model / "model")("MK<mask>", return_tensors="pt")
    assert inputs["input_ids"].tolist() == [[0, 4, 5, 9, 2]]
    assert AutoModelForMaskedLM.from_pretrained(model / "model")(**inputs).logits.shape == (1, 5, 10)
