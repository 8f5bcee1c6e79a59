"""A step's loss and gradient beside sentence-transformers', whole, in micro-batches and on two processes."""

import functools
import statistics

import pytest
import torch

from bert_engine.data.examples.packing import Buckets
from bert_engine.tasks.embed import objective
from bert_engine.training.datasets import examples
from tests.tasks.search.toys import (
    cross_encoder,
    judged_pairs,
    scored_pairs,
    sentence_transformer,
    with_negatives,
)
from tests.tasks.test_runs import PLAIN_DESCENT, assert_same_steps
from tests.tasks.toys import write
from tests.training.forks import Forks

ROWS = {
    "in_batch": functools.partial(with_negatives, negatives=2),
    "cosent": scored_pairs,
    "contrastive": judged_pairs,
    "margin_mse": functools.partial(with_negatives, scores=True, negatives=2),
    "kl": functools.partial(with_negatives, scores=True, negatives=2),
}
UNEQUAL = functools.partial(with_negatives, scores=True)


@pytest.fixture
def one_step(new_run, tmp_path):
    def make(task, rows, model, name="run", **settings):
        valid = write(tmp_path / f"{name}-valid.jsonl", with_negatives(3, seed=9))
        usual = {"train.batch_size": 64, "train.micro_batch_size": 64, "data.valid": valid, "engine.optimizer.lr": 1000}
        descent = PLAIN_DESCENT | {"engine.optimizer": "{eps: 1000, weight_decay: 0}"}
        return new_run(task, rows, name, model, **descent | usual | settings)

    return make


def assert_takes_the_step_of(run, loss, model, head_unit=1):
    """Adam's first step, with a rate as large as its epsilon, is the gradient over 1 + |gradient| / 1000."""
    loss.backward()
    assert run.values("loss") == pytest.approx([loss.item()], rel=1e-4)
    largest = max(weight.grad.abs().max() for weight in model.parameters() if weight.grad is not None)
    after, compared = run.weights(), 0
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            unit = head_unit if name.startswith("classifier.") else 1
            step = (weight.detach() - after[name]) / unit
            torch.testing.assert_close(step / (1 - step.abs() / 1000) / unit, weight.grad, atol=1e-4 * largest, rtol=0)
            compared += 1
    assert compared > 20


@pytest.mark.parametrize(("sizes", "most"), [((), 64), ((16, 4), 5)])
@pytest.mark.parametrize("name", ROWS)
def test_an_embedders_loss_is_that_of_sentence_transformers(one_step, embedder, monkeypatch, name, sizes, most):
    from sentence_transformers import util
    from sentence_transformers.sentence_transformer import losses

    monkeypatch.setattr(objective, "_ANCHORS_AT_ONCE", 7)
    rows, model = ROWS[name](12), sentence_transformer(embedder).eval()
    settings = {"task.loss": name, "task.matryoshka": list(sizes), "train.micro_batch_size": most}
    run = one_step("embed", rows, embedder, **settings).finish()

    def scaled(first, second):
        return 20 * util.pairwise_cos_sim(first, second)

    theirs = {
        "in_batch": losses.MultipleNegativesRankingLoss,
        "cosent": losses.CoSENTLoss,
        "contrastive": losses.ContrastiveLoss,
        "margin_mse": functools.partial(losses.MarginMSELoss, similarity_fct=scaled),
        "kl": functools.partial(losses.DistillKLDivLoss, similarity_fct=scaled),
    }[name](model)
    theirs = losses.MatryoshkaLoss(model, theirs, [32, *sizes]) if sizes else theirs
    queries, *documents = zip(*([*list(row.values())[:2], *row.get("negatives", ())] for row in rows), strict=True)
    features = [model.preprocess(list(queries), prompt="query: ")]
    features += [model.preprocess(list(texts), prompt="passage: ") for texts in documents]
    labels = None if name == "in_batch" else torch.tensor([list(row.values())[-1] for row in rows])
    assert_takes_the_step_of(run, theirs(features, labels), model[0].model)


@pytest.mark.parametrize("most", [64, 5])
@pytest.mark.parametrize("name", ["bce", "mse", "listwise", "margin_mse"])
def test_a_rerankers_loss_is_that_of_sentence_transformers(one_step, reranker, name, most):
    from sentence_transformers.cross_encoder import losses

    rows = {"bce": judged_pairs, "mse": scored_pairs, "listwise": UNEQUAL, "margin_mse": ROWS["kl"]}[name](12)
    if name == "listwise":
        rows = [{"query": r["query"], "docs": [r["positive"], *r["negatives"]], "scores": r["scores"]} for r in rows]
    run = one_step("rerank", rows, reranker, **{"task.loss": name, "train.micro_batch_size": most}).finish()
    start, unit = reranker, 1
    if name == "mse":  # Its head is rescaled to the scores before the step, and is trained in units of their spread.
        start = one_step("rerank", rows, reranker, "start", **{"engine.optimizer.lr": 0}).finish().model
        unit = statistics.pstdev(row["score"] for row in rows)
    model = cross_encoder(start).eval()
    *texts, labels = map(list, zip(*(row.values() for row in rows), strict=True))
    texts = [*texts[:2], *map(list, zip(*texts[2], strict=True))] if name == "margin_mse" else texts
    labels = list(map(torch.tensor, labels)) if name == "listwise" else torch.tensor(labels)
    kind = {"bce": "BinaryCrossEntropy", "mse": "MSE", "listwise": "ListNet", "margin_mse": "MarginMSE"}[name]
    assert_takes_the_step_of(run, getattr(losses, f"{kind}Loss")(model)(texts, labels), model[0].model, unit)


@pytest.mark.parametrize("name", ["listwise", "bce", "kl"])
def test_a_reranker_learns_from_both_the_positive_and_the_teacher(one_step, reranker, name):
    rows, model, terms = UNEQUAL(9), cross_encoder(reranker).eval(), []
    for row in rows:
        pairs = [(row["query"], text) for text in (row["positive"], *row["negatives"])]
        logits, teacher = model(model.preprocess(pairs))["scores"][:, 0], torch.tensor(row["scores"])
        first = torch.eye(len(pairs))[0]
        if name == "bce":
            terms += torch.nn.BCEWithLogitsLoss(reduction="none")(logits, (first + teacher.sigmoid()) / 2)
        elif name == "kl":
            terms.append(torch.nn.KLDivLoss(reduction="sum")(logits.log_softmax(0), teacher.softmax(0)))
        else:
            terms.append(torch.nn.CrossEntropyLoss()(logits, (first + teacher.softmax(0)) / 2))
    run = one_step("rerank", rows, reranker, **{"task.loss": name, "train.micro_batch_size": 4}).finish()
    assert_takes_the_step_of(run, torch.stack(terms).mean(), model[0].model)


CASES = [
    ("embed", UNEQUAL, "auto"),
    ("embed", UNEQUAL, "margin_mse"),
    ("embed", scored_pairs, "auto"),
    ("embed", judged_pairs, "auto"),
    ("rerank", UNEQUAL, "auto"),
    ("rerank", UNEQUAL, "margin_mse"),
    ("rerank", judged_pairs, "auto"),
]


@pytest.fixture
def twice(one_step, bert, reranker):
    """Returns a finished run of a case, and the same run yet to start."""

    def make(number):
        task, rows, loss = CASES[number]
        settings = {"task.loss": loss, "train.batch_size": 16, "engine.optimizer.lr": 1, "engine.precision": "fp32"}
        model, more = (bert, {"task.matryoshka": 8}) if task == "embed" else (reranker, {})
        plain, run = (one_step(task, rows(21), model, f"{name}-{number}", **settings, **more) for name in "ab")
        return plain.finish(), run

    return make


@pytest.mark.slow
def test_two_processes_give_each_loss_and_gradient_of_one(twice, tmp_path):
    runs = list(map(twice, range(len(CASES))))
    commands = [run.arguments(**{"train.micro_batch_size": 3}) for _, run in runs]
    with Forks.in_turn(commands, log := tmp_path / "log", 2) as processes:
        assert processes.wait() == 0, log.read_text()
    for plain, run in runs:
        assert_same_steps(run, plain)


@pytest.mark.parametrize("number", range(len(CASES)))
def test_the_filler_of_a_graphs_batch_changes_no_loss(twice, monkeypatch, device, number):
    plain, run = twice(number)
    monkeypatch.setattr(examples, "exact_shape", lambda own: Buckets(own, 16, 40)(own))  # for the CPU
    assert_same_steps(run.finish(**{"engine.device": device}), plain, 1e-4 if device == "cpu" else 1e-3)
