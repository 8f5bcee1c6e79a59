"""A run whose short steps overlap the update before, and leave the layers' gradients uncleared."""

import pytest

from bert_engine.runtime import overlap
from bert_engine.runtime.optimizers import optimizer
from tests.models.families import TEXT_FAMILIES
from tests.training.runs import assert_same_run

pytestmark = pytest.mark.gpu
CASES = [
    *((family, "classify", {}) for family in TEXT_FAMILIES),
    *(("Bert", task, {}) for task in ("tag", "embed", "rerank")),
    *(
        ("ModernBert", "classify", {f"engine.{key}": True})
        for key in ("gradient_checkpointing", "normalize_invertible")
    ),
    ("Bert", "classify", {"engine.precision": "fp16"}),
    ("Bert", "classify", {"train.micro_batch_size": 7}),  # Only an epoch's last step has a single micro-batch.
]


@pytest.mark.parametrize(("family", "task", "more"), CASES)
def test_it_has_the_bits_of_a_run_that_waits(new_run, model_of, monkeypatch, family, task, more):
    settings = {"engine.device": "cuda", "train.epochs": 2, "train.batch_size": 10, "train.checkpoint_every": 3} | more
    plain, run = (new_run(task, name=name, model=model_of(family, "Model", dropout=0.1), **settings) for name in "ab")
    plain.finish()
    updates, apply = [], overlap.UpdateOverlap.apply
    monkeypatch.setattr(optimizer, "LARGE_UPDATE", 1)
    monkeypatch.setattr(overlap.UpdateOverlap, "apply", lambda *arguments: updates.append(apply(*arguments)))
    assert_same_run(run.finish(), plain)
    assert updates
