"""Which step of an embedder is kept, where its ranking metric moves by chance."""

import pytest

from bert_engine.tasks.embed.task import Embed
from tests.tasks.toys import paired, write


@pytest.mark.parametrize(
    ("first_mrr", "keys", "kept"), [(0.92, {}, 2), (0.99, {}, 1), (0.92, {"train.best_metric": "mrr"}, 1)]
)
def test_less_than_one_rows_share_goes_to_the_lower_loss(new_run, monkeypatch, tmp_path, capsys, first_mrr, keys, kept):
    dictated, score = iter([(0.5, 3.0), (first_mrr, 2.0), (0.9, 1.0)]), Embed.score

    def scored(*arguments):
        return score(*arguments)._replace(metrics=dict(zip(("mrr", "loss"), next(dictated), strict=True)))

    monkeypatch.setattr(Embed, "score", scored)
    valid = write(tmp_path / "valid.jsonl", paired(30, seed=5))
    new_run("embed", **{"data.valid": valid, "train.steps": 2, "train.valid_every": 1, **keys}).finish()
    assert f"Keeping the best model, that of step {kept}:" in capsys.readouterr().out
