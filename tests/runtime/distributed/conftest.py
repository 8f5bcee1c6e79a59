import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.ranks import rank_variables

# A device, the number of processes, and those of each machine.
GROUPS = ["cpu-3", "cpu-4-2", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda-1", "cuda-2"))]


@pytest.fixture(scope="package", params=GROUPS)
def group(request, tmp_path_factory):
    """Started with torchrun's variables but without torchrun, which would itself stop the survivors of a death."""
    device, *sizes = request.param.split("-")
    folder = tmp_path_factory.mktemp("processes")
    command = [sys.executable, "-m", "tests.runtime.distributed.scenarios", device, folder]
    processes = [
        subprocess.Popen(command, cwd=Path(__file__).parents[3], env=os.environ | variables)
        for variables in rank_variables(*map(int, sizes))
    ]
    try:
        statuses = [process.wait(timeout=120 if device == "cuda" else 600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(len(processes))]
    return SimpleNamespace(device=device, folder=folder, ranks=ranks, statuses=statuses, sharers=int(sizes[-1]))


@pytest.fixture(params=["whole", "sharded"])
def ranks(request, group):
    """What each process returned for the scenarios that run both ways."""
    return [rank[request.param] for rank in group.ranks]
