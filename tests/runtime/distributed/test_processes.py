"""Several processes, on gloo and on NCCL. Each group is started once, and runs scenarios.py."""

import pytest
import torch

from bert_engine.runtime.distributed.world import World
from tests.runtime.distributed.scenarios import first_step, frozen_within_a_step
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


def test_gpus_use_nccl_and_cpus_gloo(group):
    assert group.ranks[0]["backend"] == {"cpu": "gloo", "cuda": "nccl"}[group.device]


@pytest.mark.parametrize("scenario", ["even_shares", "uneven_shares", "two_backwards_or_none"])
def test_processes_give_the_losses_and_weights_of_one_big_batch(group, ranks, scenario):
    alone = toy_trainer(group.device)
    expected, first = train(alone, 20), ranks[0][scenario]
    for report, one in zip(first["reports"], expected, strict=True):
        assert report["loss"] == pytest.approx(one.loss, abs=1e-5)
        assert report["gradient_norm"] == pytest.approx(one.gradient_norm, rel=1e-5)
    torch.testing.assert_close(first["weights"], weights(alone))
    for rank in ranks:
        assert_identical(rank[scenario], first)


def test_gradients_that_the_layers_add_in_place_are_reduced(group, ranks):
    expected = layer_gradients(group.device, parts=1)
    for rank in ranks:
        torch.testing.assert_close(rank["real_layers"], expected, atol=1e-7, rtol=1e-4)


def test_an_overflow_or_a_gradient_in_one_process_counts_in_all(ranks):
    before, first = weights(toy_trainer()), ranks[0]["half_precision"]
    assert [(r["skipped"], r["loss_scale"]) for r in first["reports"]] == [
        (True, 2**15),
        (False, 2**15),
        (False, 2**15),
    ]
    assert [name for name in before if torch.equal(before[name], first["weights"][name])] == ["unused.weight"]
    for rank in ranks:
        assert_identical(rank["half_precision"]["weights"], first["weights"])


def test_processes_agree_on_the_scale_of_the_first_step_whichever_calls_they_make(group):
    expected = first_step(World(torch.device(group.device)))
    assert not expected["skipped"]
    for rank in group.ranks:
        assert rank["first_step"] == pytest.approx(expected, rel=1e-3)


def test_each_process_has_its_own_dropout(group):
    assert len({tuple(rank["dropout"]) for rank in group.ranks}) == len(group.ranks)


def test_gradients_cross_once_a_step_and_start_before_the_last_backward_ends(group):
    events = group.ranks[0]["overlap"]
    assert [event for event in events if isinstance(event, str)] == ["backward ends"] * 2
    assert events[0] == "backward ends" != events[1]
    assert sum(event for event in events if isinstance(event, int)) == pytest.approx(3 * 601 * 600, rel=1e-3)


def test_resume_is_bit_for_bit(ranks):
    for rank in ranks:
        assert_identical(*rank["resume"])
        assert_identical(rank["resume"], ranks[0]["resume"])


@pytest.mark.parametrize("shard", [False, True])
def test_a_checkpoint_of_several_processes_goes_on_in_one(group, shard):
    resumed, unbroken = toy_trainer(accumulation_steps=2, weights_seed=1), toy_trainer()
    resumed.load_checkpoint(group.folder / f"halfway-{shard}")
    report = micro_step(resumed, *(tensor[12:] for tensor in batch(10))).result()
    assert report.loss == pytest.approx(train(unbroken, 11)[-1].loss, abs=1e-5)
    torch.testing.assert_close(weights(resumed), weights(unbroken))


def test_a_failed_save_and_weights_that_differ_are_errors_in_every_process(group, ranks):
    for rank in ranks:
        assert "needs a folder" in rank["refusals"][0]
        if len(ranks) > 1:
            assert "head.bias differs between processes 0 and 1" in rank["refusals"][1]
            assert not (group.folder / "diverged").exists()


def test_a_gradient_gathered_before_freezing_is_summed_too(group, ranks):
    expected = frozen_within_a_step(World(torch.device(group.device)), group.folder, shard=False)
    for rank in ranks:
        torch.testing.assert_close(rank["frozen_within_a_step"], expected)


def test_graphs_of_any_sizes_give_the_bits_of_a_run_without(ranks):
    for rank in ranks:
        assert_identical(rank["graphs_of_unequal_sizes"][0], ranks[0]["graphs_of_unequal_sizes"][1])


def test_steps_beside_the_last_update_give_the_bits_of_plain_ones(ranks):
    for rank in ranks:
        assert_identical(rank["overlapped_steps"][0], ranks[0]["overlapped_steps"][1])


def test_reentrant_checkpointing_gives_the_same_gradients(group):
    for rank in group.ranks:
        torch.testing.assert_close(*rank["reentrant"])


def test_buffers_agree_as_under_ddp(group):
    if len(group.ranks) not in (2, 3):
        pytest.skip("run on two or three processes")
    for rank in group.ranks:
        torch.testing.assert_close(*rank["buffers"])
        assert_identical(rank["buffers"][0], group.ranks[0]["buffers"][0])


def test_processes_with_other_parameters_are_refused(group):
    if len(group.ranks) == 1:
        pytest.skip("needs a second process")
    for rank in group.ranks:
        assert "process 0 has weight [4, 4] where 1 has weight [5, 4]" in rank["other_parameters"]


def test_a_sharded_model_is_refused_by_name(group):
    if len(group.ranks) not in (2, 3):
        pytest.skip("run on two or three processes")
    assert "sharded by FSDP" in group.ranks[0]["fsdp"]


def test_a_hung_process_is_given_up_on_but_long_work_is_waited_for(group):
    if len(group.ranks) not in (2, 3):
        pytest.skip("run on two or three processes")
    waited, message = group.ranks[1]["hung_peer"]
    assert waited == "waited"
    assert "gave up waiting" in message and "peer_timeout (now 2 seconds)" in message


def test_all_exit_cleanly_unless_one_dies_and_then_the_rest_fail(group):
    assert group.statuses == ([1, 1, 9] if len(group.ranks) == 3 else [0] * len(group.ranks))
