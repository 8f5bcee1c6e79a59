"""examples/colbert.py."""

import runpy

import transformers

from tests.tasks.search.toys import with_negatives
from tests.tasks.toys import write
from tests.training.runs import ROOT


def test_it_learns_and_saves_a_plain_encoder(bert, tmp_path, monkeypatch):
    rows = write(tmp_path / "mined.jsonl", with_negatives(40))
    arguments = [rows, "--model", bert, "--epochs", 8, "--output", tmp_path / "colbert"]
    monkeypatch.setattr("sys.argv", ["colbert.py", *map(str, arguments)])
    losses = runpy.run_path(str(ROOT / "examples/colbert.py"))["losses"]
    assert losses[-1] < losses[0]
    _, found = transformers.AutoModel.from_pretrained(tmp_path / "colbert", output_loading_info=True)
    assert not found["missing_keys"]
