"""text-run/ holds a run that release 1 stopped at step 2 of 5, on text that today's rules read otherwise.

It trained its own vocabulary. The losses here are those with which release 1 went on.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from bert_engine.cli import main
from bert_engine.data.store.tokens import TokenStore, UnusableStore
from tests.training.runs import ROOT, Run, write_corpus

LOSSES = [4.376395263671875, 4.340178279588502, 4.235080261230468, 4.153555110777738, 4.114947070668164]
VALID_LOSS = 4.043381827218192


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr("bert_engine.training.logging.plot.Plot.draw", lambda self: None)
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/release-1/text-run", tmp_path / "copy"))
    return next(Path("run/cache").glob("tokens-*")) / "train"


def overwrite(path, place, content):
    with path.open("r+b") as file:
        file.seek(place)
        file.write(content)


@pytest.mark.parametrize("cache", ["kept", "lost", "damaged"])
def test_its_run_goes_on_with_its_own_tokens_to_its_own_losses(store, capsys, cache):
    tokens = (store / "tokens.bin").read_bytes()
    if cache == "lost":
        shutil.rmtree("run/cache")
    if cache == "damaged":
        overwrite(store / "tokens.bin", 20, bytes(40))
    assert main(["pretrain", "run.yaml"]) == 0
    assert ("Tokenizing" in capsys.readouterr().out) == (cache != "kept")
    assert (store / "tokens.bin").read_bytes() == tokens
    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [record["loss"] for record in records if "loss" in record] == pytest.approx(LOSSES, abs=1e-5)
    assert records[-1]["valid_loss"] == pytest.approx(VALID_LOSS, abs=1e-5)
    assert AutoTokenizer.from_pretrained("run/model").tokenize("Café") == ["c", "##a", "##f", "##e"]
    assert main(["pretrain", "run.yaml", "train.steps=6"]) == 0  # From a checkpoint of today, under the same rules.


def test_its_run_still_refuses_other_text_and_another_tokenizer(store, capsys, tokenizer_files):
    assert main(["pretrain", "run.yaml", f"data.tokenizer={tokenizer_files['wordpiece']}"]) == 1
    assert "the tokenizer (data.tokenizer) has changed" in capsys.readouterr().err
    Path("text/test.txt").write_text("other")
    assert main(["pretrain", "run.yaml"]) == 1
    assert "the text of data.train or data.valid has changed" in capsys.readouterr().err


def test_its_run_with_a_vocab_txt_goes_on_to_its_own_losses(store, tmp_path):
    settings = {"model.hidden_size": 4, "model.num_hidden_layers": 1, "train.steps": 3}
    run = Run(write_corpus(tmp_path), tmp_path / "run", settings)
    shutil.copytree(ROOT / "tests/stored/release-1/run", run.output)
    run.finish()
    assert (run.values("loss")[-1], run.values("valid_loss")[-1]) == pytest.approx((3.82795953, 3.82410065), abs=1e-5)


def test_its_store_opens_whole(store):
    opened = TokenStore(store)
    assert (opened.documents, opened.tokens, len(opened.sections)) == (25, 447, 1)
    assert opened.ids.tobytes() == (store / "tokens.bin").read_bytes()


def test_its_store_is_refused_with_the_zeros_that_a_lost_spool_left(store):
    overwrite(store / "tokens.bin", 0, bytes(300))
    np.bincount(np.fromfile(store / "tokens.bin", "<u2"), minlength=80).tofile(store / "counts.bin")
    with pytest.raises(UnusableStore):
        TokenStore(store)
