"""Two and three processes on gloo, and one on NCCL. Each group is started once, and runs in_processes.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bert_engine.runtime.distributed.world import World, join_world
from bert_engine.support.errors import UserError
from tests.runtime.in_processes import frozen_within_a_step
from tests.runtime.toys import (
    assert_identical,
    batch,
    layer_gradients,
    micro_step,
    toy_trainer,
    train,
    weights,
)

pytestmark = pytest.mark.slow
GROUPS = ["cpu-2", "cpu-3", pytest.param("cuda-1", marks=pytest.mark.gpu)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module", params=GROUPS)
def group(request, tmp_path_factory):
    """Started with torchrun's variables but without torchrun, which would itself stop the survivors of a death."""
    device, size = request.param.split("-")
    folder = tmp_path_factory.mktemp("processes")
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.runtime.in_processes", device, folder],
            cwd=Path(__file__).parents[2],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(int(size))
    ]
    try:
        statuses = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(int(size))]
    return SimpleNamespace(device=device, folder=folder, ranks=ranks, statuses=statuses)


def test_gpus_use_nccl_and_cpus_gloo(group):
    assert group.ranks[0]["backend"] == {"cpu": "gloo", "cuda": "nccl"}[group.device]


@pytest.mark.parametrize("scenario", ["even_shares", "uneven_shares", "two_backwards_or_none"])
def test_processes_give_the_losses_and_weights_of_one_big_batch(group, scenario):
    alone = toy_trainer(group.device)
    expected, first = train(alone, 20), group.ranks[0][scenario]
    for report, one in zip(first["reports"], expected, strict=True):
        assert report["loss"] == pytest.approx(one.loss, abs=1e-5)
        assert report["gradient_norm"] == pytest.approx(one.gradient_norm, rel=1e-5)
    torch.testing.assert_close(first["weights"], weights(alone))
    for rank in group.ranks:
        assert_identical(rank[scenario], first)


def test_gradients_that_the_layers_add_in_place_are_reduced(group):
    expected = layer_gradients(group.device, parts=1)
    for rank in group.ranks:
        torch.testing.assert_close(rank["real_layers"], expected, atol=1e-7, rtol=1e-4)


def test_an_overflow_or_a_gradient_in_one_process_counts_in_all(group):
    before, first = weights(toy_trainer()), group.ranks[0]["half_precision"]
    assert [(r["skipped"], r["loss_scale"]) for r in first["reports"]] == [
        (True, 2**15),
        (False, 2**15),
        (False, 2**15),
    ]
    assert [name for name in before if torch.equal(before[name], first["weights"][name])] == ["unused.weight"]
    for rank in group.ranks:
        assert_identical(rank["half_precision"]["weights"], first["weights"])


def test_each_process_has_its_own_dropout(group):
    assert len({tuple(rank["dropout"]) for rank in group.ranks}) == len(group.ranks)


def test_gradients_cross_once_a_step_and_start_before_the_last_backward_ends(group):
    events = group.ranks[0]["overlap"]
    assert [event for event in events if isinstance(event, str)] == ["backward ends"] * 2
    assert events[0] == "backward ends" != events[1]
    assert sum(event for event in events if isinstance(event, int)) == 3 * 601 * 600 + 2  # and the step's two totals


def test_resume_is_bit_for_bit(group):
    for rank in group.ranks:
        assert_identical(*rank["resume"])
        assert_identical(rank["resume"], group.ranks[0]["resume"])


def test_a_checkpoint_of_several_processes_goes_on_in_one(group):
    resumed, unbroken = toy_trainer(accumulation_steps=2, weights_seed=1), toy_trainer()
    resumed.load_checkpoint(group.folder / "halfway")
    report = micro_step(resumed, *(tensor[12:] for tensor in batch(10))).result()
    assert report.loss == pytest.approx(train(unbroken, 11)[-1].loss, abs=1e-5)
    torch.testing.assert_close(weights(resumed), weights(unbroken))


def test_a_failed_save_and_weights_that_differ_are_errors_in_every_process(group):
    for rank in group.ranks:
        assert "needs a folder" in rank["refusals"][0]
        if len(group.ranks) > 1:
            assert "head.bias differs between processes 0 and 1" in rank["refusals"][1]
            assert not (group.folder / "diverged").exists()


def test_a_gradient_gathered_before_freezing_is_summed_too(group):
    expected = frozen_within_a_step(World(torch.device(group.device)), group.folder)
    for rank in group.ranks:
        torch.testing.assert_close(rank["frozen_within_a_step"], expected)


def test_a_sharded_model_is_refused_by_name(group):
    if len(group.ranks) != 2:
        pytest.skip("run on two processes")
    assert "sharded by FSDP" in group.ranks[0]["sharded"]


def test_a_hung_process_is_given_up_on_but_long_work_is_waited_for(group):
    if len(group.ranks) != 2:
        pytest.skip("run on two processes")
    waited, message = group.ranks[1]["hung"]
    assert waited == "waited"
    assert "gave up waiting" in message and "peer_timeout (now 2 seconds)" in message


def test_processes_that_cannot_connect_are_told_of_the_interface(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Gloo connectFullMesh failed with connect [127.0.1.1]:4711: Connection refused")

    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(torch.distributed, "new_group", refuse)
    with pytest.raises(UserError, match=r"GLOO_SOCKET_IFNAME.*Connection refused"):
        join_world("cpu")


def test_all_exit_cleanly_unless_one_dies_and_then_the_rest_fail(group):
    assert group.statuses == ([1, 1, 9] if len(group.ranks) == 3 else [0] * len(group.ranks))
