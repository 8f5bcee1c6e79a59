"""A sharded optimizer gives what a whole one gives, from a share of the memory."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from bert_engine.runtime.distributed import sharding
from bert_engine.runtime.distributed.sharding import deal_whole, sharding_pays, split_evenly
from tests.runtime.distributed.scenarios import RECIPES
from tests.runtime.toys import assert_identical, toy_trainer, train, weights

MODERNBERT_MATRICES = [2304 * 768, 768 * 768, 2304 * 768, 1152 * 768] * 22


@pytest.mark.parametrize("lay_out", [deal_whole, split_evenly])
@pytest.mark.parametrize("processes", [1, 3, 8, 64])
def test_tensors_lie_apart_and_aligned_within_the_buffer(lay_out, processes):
    sizes = random.Random(processes).choices([0, 1, 5, 64, 1000, 4097], k=20)
    offsets, segment = lay_out(sizes, processes)
    spans = sorted((offset, offset + size) for offset, size in zip(offsets, sizes, strict=True) if size)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    assert spans[-1][1] <= processes * segment and not any(offset % 64 for offset in (*offsets, segment))
    if lay_out is deal_whole:
        assert all(start // segment == (end - 1) // segment for start, end in spans)


def test_whole_matrices_are_dealt_out_evenly():
    assert deal_whole(MODERNBERT_MATRICES, 8).segment * 8 < 1.03 * sum(MODERNBERT_MATRICES)


@pytest.mark.parametrize(
    ("processes", "links", "state", "muon", "pays"),
    [
        (8, [18] * 7, 10**9, 10**8, True),
        (8, [18] * 7, 10**9, 0, False),
        (8, [18] * 7, 10**7, 10**6, False),
        (8, [12, *[0] * 6], 10**9, 10**8, False),
        (8, [0] * 7, 11 * 10**9, 0, True),
        (1, [], 11 * 10**9, 10**8, False),
    ],
)
def test_auto_shards_for_muon_over_nvlink_and_for_memory(monkeypatch, processes, links, state, muon, pays):
    monkeypatch.setattr(sharding, "nvlink_counts", lambda _: links)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 10**9))
    world = SimpleNamespace(local_size=processes, device=torch.device("cuda", 0), gather=lambda vote: [vote])
    assert sharding_pays(world, state, muon) == pays


@pytest.mark.gpu
def test_torch_still_tells_the_nvlinks():
    assert len(sharding.nvlink_counts(torch.device("cuda", 0))) == torch.cuda.device_count() - 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_rule_and_precision_gives_what_it_gives_unsharded(group, recipe):
    whole, sharded = (group.ranks[0][way]["recipes"][recipe] for way in ("whole", "sharded"))
    assert not all(report["skipped"] for report in whole["reports"])
    # A norm that is summed in another order may round a weight, or Muon's direction, the other way.
    torch.testing.assert_close(sharded, whole, atol=1e-5 if recipe in ("adamw", "lamb") else 1e-3, rtol=1e-3)
    for rank in group.ranks:
        assert_identical(rank["sharded"]["recipes"][recipe], sharded)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_each_process_keeps_only_its_share_of_the_state(group, rule):
    whole = group.ranks[0]["whole"]["state_elements"][rule]
    shares = [rank["sharded"]["state_elements"][rule] for rank in group.ranks]
    assert sum(shares[: group.sharers]) == whole and max(shares) < 1.15 * whole / group.sharers


@pytest.mark.slow
def test_the_state_follows_parameters_that_are_frozen_and_thawed(group):
    for rank in group.ranks:
        torch.testing.assert_close(rank["sharded"]["changes"], group.ranks[0]["whole"]["changes"])


@pytest.mark.slow
def test_a_sharded_checkpoint_goes_on_unsharded_and_the_reverse(group):
    unbroken = toy_trainer(group.device)
    train(unbroken, 6)
    for way in ("whole", "sharded"):
        torch.testing.assert_close(group.ranks[-1][way]["resume_the_other_way"], weights(unbroken))


@pytest.mark.slow
def test_a_run_keeps_a_share_of_the_fp32_weights_and_loses_no_bit_of_them(group):
    whole, sharded = (group.ranks[0][way]["master_weights"] for way in ("whole", "sharded"))
    assert sharded["weights"]
    assert_identical(sharded["weights"], whole["weights"])
    assert sharded["fp32"] < 1.2 * whole["fp32"] / group.sharers
