"""torch's fully_shard around swapped models, on two CPU processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.models.swap.sharded import CASES, model_and_batches, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("sharded"), os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.models.swap.sharded", folder]
    processes = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[3], env=environment) for rank in "01"]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", range(len(CASES)))
def test_the_losses_are_those_of_transformers_in_one_process(ranks, case):
    expected = torch.tensor(train(*model_and_batches(CASES[case][0])))
    error = (torch.tensor([rank["losses"][case] for rank in ranks]).mean(0) - expected).abs().max()
    print(f"{CASES[case]}: {error:.1e}")
    assert error < 1e-4


def test_what_cannot_work_is_refused_by_name(ranks):
    assert "replace_layers must come before fully_shard" in ranks[0]["order"]
    assert "restore_layers cannot follow fully_shard" in ranks[0]["restore"]
    assert "fully_shard on a part of a layer, at mlp" in ranks[0]["part"]
