"""The layer under torch's DistributedDataParallel, in two processes."""

import os

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from tests.layer.reference import make_layer


def model_and_batch():
    torch.manual_seed(0)
    shared = make_layer(hidden_size=16)
    shared.set_options(gradient_checkpointing=True)
    shared.inter_b.requires_grad_(False)
    return torch.nn.Sequential(shared, make_layer(hidden_size=16), shared), torch.randn(8, 5, 16)


def in_process(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, batch = model_and_batch()
    wrapped, (first, second) = DistributedDataParallel(model), batch.chunk(2)[rank].chunk(2)
    for _ in range(2):  # DDP rebuilds its buckets after the first step
        model.zero_grad()
        with wrapped.no_sync():
            wrapped(first).sin().sum().backward()
        wrapped(second).sin().sum().backward()
    torch.save([parameter.grad for parameter in model.parameters()], folder / f"{rank}.pt")
    distributed.destroy_process_group()
    os._exit(0)  # Under DDP gloo's threads outlive that, and one that needs the GIL while Python shuts down aborts.


@pytest.mark.slow
def test_two_processes_get_the_mean_gradient(tmp_path):
    model, batch = model_and_batch()
    (model(batch).sin().sum() / 2).backward()
    torch.multiprocessing.spawn(in_process, (tmp_path,), nprocs=2)
    expected = [parameter.grad for parameter in model.parameters()]
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-4, atol=1e-4)
