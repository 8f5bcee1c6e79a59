"""CUDA graphs, and a step that never waits for the GPU."""

import pytest
import torch
from torch import nn

from engine import initialize
from tests.runtime.toys import assert_identical, batch, toy_trainer, weights

pytestmark = pytest.mark.gpu


def run_steps(trainer, loss_of, steps, graphs):
    """Each step is a list of micro-batches, each a tuple of tensors."""
    reports = []
    for micro_batches in steps:
        rows = sum(len(inputs[0]) for inputs in micro_batches)
        for inputs in micro_batches:
            size = len(inputs[0])
            trainer.accumulate(loss_of, *inputs, share=size / rows, last=False, graph=size if graphs else None)
        reports.append(trainer.update())
    return reports


def toy_steps(count):
    return [
        [tuple(t.cuda() for t in batch(3 * step + i, n)) for i, n in enumerate([16, 16, 7])] for step in range(count)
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
    x, labels = steps[0][0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_steps(trainer, trainer.module, steps, graphs)
        trainer.backward(trainer(x, labels), weight=(labels != -100).sum())
        last = trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert last.result().step == 14
