"""CUDA graphs, and a step that never waits for the GPU."""

import warnings

import pytest
import torch
from torch import nn

from bert_engine import initialize
from tests.runtime.toys import assert_identical, batch, count, toy_trainer, weights

pytestmark = pytest.mark.gpu


def run_steps(trainer, loss_of, steps, graphs):
    """Each step is a list of micro-batches, each a tuple of tensors."""
    reports = []
    for micro_batches in steps:
        rows = sum(len(inputs[0]) for inputs in micro_batches)
        for inputs in micro_batches:
            size = len(inputs[0])
            trainer.accumulate(loss_of, *inputs, weight=size / rows, last=False, graph=size if graphs else None)
        reports.append(trainer.update())
    return reports


def toy_steps(steps):
    return [
        [tuple(t.cuda() for t in batch(3 * step + i, n)) for i, n in enumerate([16, 16, 7])] for step in range(steps)
    ]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_graphs_give_the_results_of_eager_steps_with_dropout_and_a_smaller_last_micro_batch(precision):
    results = []
    for graphs in (False, True):
        trainer = toy_trainer("cuda", dropout=0.3, precision=precision, schedule={"total_steps": 6})
        random_state = torch.cuda.get_rng_state()
        reports = run_steps(trainer, trainer.module, toy_steps(6), graphs)
        results.append(([report.result() for report in reports], weights(trainer)))
        assert_identical(torch.cuda.get_rng_state(), random_state)
    assert results[0][0] == results[1][0]
    assert_identical(results[0][1], results[1][1])


def test_a_replay_does_not_call_the_module():
    trainer = toy_trainer("cuda")
    run_steps(trainer, trainer.module, toy_steps(1), graphs=True)
    calls = []
    trainer.module.register_forward_hook(lambda *_: calls.append(1))
    run_steps(trainer, trainer.module, toy_steps(2), graphs=True)
    assert not calls


def test_a_graph_goes_on_rightly_from_a_loaded_checkpoint(tmp_path):
    trainer = toy_trainer("cuda", dropout=0.3, precision="bf16")
    run_steps(trainer, trainer.module, toy_steps(2), graphs=True)
    trainer.save_checkpoint(tmp_path)
    expected = [report.result() for report in run_steps(trainer, trainer.module, toy_steps(2), graphs=True)]
    trainer.load_checkpoint(tmp_path)
    assert [report.result() for report in run_steps(trainer, trainer.module, toy_steps(2), graphs=True)] == expected


def test_graphs_of_two_sizes_take_hardly_more_memory_than_eager_steps():
    peaks = []
    for graphs in (False, True):
        trainer = initialize(nn.Sequential(nn.Linear(1024, 1024), *(nn.GELU() for _ in range(16))))
        steps = [[(torch.ones(rows, 1024, device="cuda"),) for rows in (2**15, 2**15, 3 * 2**13)]] * 2
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        run_steps(trainer, lambda x, model=trainer.module: model(x).mean(), steps, graphs)
        peaks.append(torch.cuda.max_memory_reserved())
        del steps
    assert peaks[1] < 1.3 * peaks[0]  # A second pool would make it 1.75.


@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_never_waits_for_the_gpu(graphs):
    trainer, steps = toy_trainer("cuda", dropout=0.3, precision="fp16"), toy_steps(12)
    run_steps(trainer, trainer.module, steps[:1], graphs)
    trainer.train_step(trainer.module, *steps[0][0], graph=graphs)
    x, labels = steps[0][0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_steps(trainer, trainer.module, steps, graphs)
        trainer.train_step(trainer.module, x, labels, weight=(labels != -100).sum(), graph=graphs)
        trainer.backward(trainer(x, labels), weight=(labels != -100).sum())
        last = trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert last.result().step == 16


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "muon"])
def test_a_whole_step_from_a_graph_is_the_eager_step_at_every_size(precision, optimizer):
    results = []
    for graph in (False, True):
        config = {"precision": precision, "optimizer": {"name": optimizer}, "schedule": {"total_steps": 12}}
        trainer, reports = toy_trainer("cuda", dropout=0.3, **config), []
        for step, rows in enumerate([200, 24, 400, 24, 200, 7] * 2):
            x, labels = batch(step, rows)
            reports.append(trainer.train_step(trainer.module, x, labels, weight=count(labels), graph=graph))
        results.append(([report.result() for report in reports], weights(trainer)))
    assert results[0][0] == results[1][0]
    assert_identical(results[0][1], results[1][1])


def test_a_new_size_captures_no_earlier_one_again_and_a_smaller_one_needs_no_warm_up():
    trainer, seen = toy_trainer("cuda"), []

    def loss_of(inputs):
        seen.append(len(inputs["x"]))
        return trainer.module(**inputs)

    for rows in [100, 200, 50, 100, 50, 200]:
        trainer.train_step(loss_of, dict(zip(("x", "labels"), batch(0, rows), strict=True)), graph=True)
    assert seen == [100, 100, 200, 200, 50]


def test_graphs_that_gave_up_their_memory_are_captured_anew(monkeypatch):
    monkeypatch.setattr("bert_engine.runtime.graphs._LARGEST_KEPT_POOL", 0)
    trainers = {graph: toy_trainer("cuda", dropout=0.3) for graph in (False, True)}
    for graph, trainer in trainers.items():
        for step, rows in enumerate([50, 50, 200, 50, 400, 200, 50]):
            trainer.train_step(trainer.module, *batch(step, rows), graph=graph)
    assert_identical(*map(weights, trainers.values()))


def test_a_graph_is_not_used_for_another_constant_function_or_mode():
    def scaled(x, labels, factor):
        return trainer.module(x, labels) * factor

    def negated(x, labels, factor):
        return -scaled(x, labels, factor)

    losses = []
    for graph in (False, True):
        trainer = toy_trainer("cuda", dropout=0.3)
        for loss_of, factor, drops in [
            (scaled, 1, True),
            (scaled, 2, True),
            (negated, 2, True),
            (scaled, 1, False),
        ] * 2:
            trainer.module.dropout.train(drops)
            losses.append(trainer.train_step(loss_of, *batch(0), factor, graph=graph).result().loss)
    assert losses[:8] == losses[8:]


def test_too_many_sizes_run_without_a_graph(monkeypatch):
    monkeypatch.setattr("bert_engine.runtime.graphs._MOST_GRAPHS", 2)
    trainer = toy_trainer("cuda")
    with pytest.warns(UserWarning, match="further sizes run without one"):
        reports = [trainer.train_step(trainer.module, *batch(0, rows), graph=True) for rows in (9, 8, 7, 6)]
    assert [report.result().step for report in reports] == [1, 2, 3, 4]


def test_a_function_may_keep_its_loss():
    trainer, kept = toy_trainer("cuda"), []

    def loss_of(x, labels):
        kept.append(trainer.module(x, labels))
        return kept[-1]

    for step in range(3):
        loss = trainer.train_step(loss_of, *batch(step), graph=True).result().loss
    assert kept[-1].item() == loss


def test_a_function_that_cannot_be_captured_runs_without_a_graph_and_harms_no_other():
    def reads_its_input(x, labels):
        return trainer.module(x, labels) + 0 * x[0, 0].item()

    results = []
    for graph in (False, True):
        trainer = toy_trainer("cuda", dropout=0.3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step, loss_of in enumerate([reads_its_input, trainer.module, lambda *x: reads_its_input(*x)] * 2):
                trainer.train_step(loss_of, *batch(step), graph=graph)
        assert sum("cannot be captured" in str(warning.message) for warning in caught) == 2 * graph
        results.append(weights(trainer))
    torch.cuda.empty_cache()
    assert_identical(*results)
