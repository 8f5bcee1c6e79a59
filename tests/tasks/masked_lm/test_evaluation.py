"""`evaluate` on a masked-LM model."""

import shutil

import pytest

from bert_engine.inference.model import Model
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.errors import UserError


def evaluate(source, file, keys):
    return Model(source.name, {"engine.device": "cpu", **keys}).score(file).metrics


def test_it_gives_a_runs_own_validation_and_takes_a_model_without_its_run(new_run, corpus, tmp_path):
    run = new_run(**{"data.seq_length": 16, "data.valid_mask_ratio": 0.4}).finish()
    expected = {name: pytest.approx(run.values(f"valid_{name}")[-1], abs=1e-6) for name in ("loss", "accuracy")}
    file, source = str(corpus / "valid.txt"), Pretrained.find(run.output)
    assert evaluate(source, file, {}) == expected
    alone = Pretrained.find(shutil.copytree(source.folder, tmp_path / "alone"))
    assert evaluate(alone, file, {}) == expected
    (alone.folder / "bert_engine.json").unlink()
    assert evaluate(alone, file, {}) != expected
    assert evaluate(alone, file, {"data.seq_length": "16", "data.mask_ratio": "0.4"}) == expected

    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(UserError, match="no text in"):
        evaluate(source, str(tmp_path / "empty.txt"), {})
    for key, message in {"data.seq_length": "at most 24", "train.steps": "no effect here"}.items():
        with pytest.raises(UserError, match=message):
            evaluate(source, file, {key: "25"})
