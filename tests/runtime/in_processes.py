"""What each process of test_processes.py runs. It saves what each scenario returned, for the tests to judge."""

import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from bert_engine import initialize
from bert_engine.runtime.distributed.world import join_world
from bert_engine.support.errors import UserError
from tests.runtime.toys import batch, count, layer_gradients, micro_step, toy_trainer, train, weights


def outcome(trainer, reports):
    return {"reports": [asdict(report) for report in reports], "weights": weights(trainer)}


def even_shares(world, folder):
    trainer = toy_trainer(world.device, weights_seed=world.rank, accumulation_steps=2)
    return outcome(trainer, train(trainer, 20))


def uneven_shares(world, folder):
    """In turn, one process has three micro-batches, or two and the next one has the third. The others have none."""
    trainer, reports = toy_trainer(world.device), []
    for step in range(20):
        x, labels = (tensor.to(world.device) for tensor in batch(step))
        owners = [step, step, step + step // 3 % 2]
        pieces = zip(owners, x.chunk(3), labels.chunk(3), strict=True)
        mine = [piece for owner, *piece in pieces if owner % world.size == world.rank]
        for piece in mine:
            trainer.accumulate(trainer.module, *piece, weight=count(piece[1]) / count(labels), last=piece is mine[-1])
        reports.append(trainer.update().result())
    return outcome(trainer, reports)


def two_backwards_or_none(world, folder):
    """The first process has the whole batch, in two backwards before one `step`. The others have nothing."""
    trainer, reports = toy_trainer(world.device), []
    for step in range(20):
        for x, labels in zip(*(tensor.chunk(2) for tensor in batch(step)), strict=True):
            trainer.backward(trainer(x, labels), weight=count(labels) if world.is_main else 0)
        reports.append(trainer.step().result())
    return outcome(trainer, reports)


def half_precision(world, folder):
    """The last process alone overflows, and alone uses a parameter. Then a layer is frozen for a step."""
    trainer = toy_trainer(world.device, precision="fp16")
    is_last = world.rank == world.size - 1
    trainer.backward(trainer(*batch(0)) * (1e9 if is_last else 0.1))
    reports = [trainer.step().result()]
    trainer.backward(trainer(*batch(0)) * 0.1 + (trainer.module.unused.bias.sum() if is_last else 0))
    reports.append(trainer.step().result())
    trainer.module.first.requires_grad_(False)
    trainer.backward(trainer(*batch(0)) * 0.1)
    return outcome(trainer, [*reports, trainer.step().result()])


def frozen_within_a_step(world, folder):
    """The last process has the first micro-batch, after which a part is frozen, and the first has the second."""
    trainer = toy_trainer(world.device)
    for step in range(2):
        if world.rank == world.size - 1:
            trainer.accumulate(trainer.module, *batch(2 * step))
        trainer.module.first.requires_grad_(False)
        if world.is_main:
            trainer.accumulate(trainer.module, *batch(2 * step + 1), last=True)
        trainer.update()
    return weights(trainer)


def sharded(world, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    try:
        initialize(fully_shard(nn.Linear(4, 4), mesh=init_device_mesh(world.device.type, (world.size,))))
    except TypeError as error:
        return str(error)


def real_layers(world, folder):
    return layer_gradients(world.device, parts=2)


def dropout(world, folder):
    return initialize(nn.Sequential(nn.PReLU(), nn.Dropout()), {"device": world.device})(torch.ones(99)).tolist()


def overlap(world, folder):
    """The order of events in a step of two micro-batches, for a model that fills several buckets."""
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))
    trainer = initialize(model, {"device": world.device, "accumulation_steps": 2})
    events, all_reduce = [], dist.all_reduce
    for watching in (False, True):
        if watching:
            dist.all_reduce = lambda tensor, **options: events.append(tensor.numel()) or all_reduce(tensor, **options)
        for _ in range(2):
            x = torch.ones(600, device=world.device, requires_grad=True)
            hidden = x * 2
            hidden.register_hook(lambda _, watching=watching: events.append("backward ends") if watching else None)
            trainer.backward(trainer(hidden).sum())
            trainer.step()
    dist.all_reduce = all_reduce
    return events


def resume(world, folder):
    config = {"dropout": 0.3, "precision": "bf16", "optimizer": {"name": "muon"}}
    unbroken = toy_trainer(world.device, **config)
    train(unbroken, 3)
    unbroken.save_checkpoint(folder / "dropout")
    resumed = toy_trainer(world.device, weights_seed=1, **config)
    resumed.load_checkpoint(folder / "dropout")
    return [outcome(trainer, train(trainer, 3)) for trainer in (unbroken, resumed)]


def save_within_a_step(world, folder):
    """After 10 steps and the first half of the next batch."""
    trainer = toy_trainer(world.device, accumulation_steps=2)
    train(trainer, 10)
    micro_step(trainer, *(tensor[:12].chunk(world.size)[world.rank] for tensor in batch(10)))
    trainer.save_checkpoint(folder / "halfway")


def refusals(world, folder):
    trainer, messages = toy_trainer(world.device), []
    (folder / "file").touch()
    for edit, destination in [(0, "file"), (world.rank, "diverged")]:
        trainer.module.head.bias.data[2] += edit
        try:
            trainer.save_checkpoint(folder / destination)
        except UserError as error:
            messages.append(str(error))
    return messages


def hung_peer(world, folder):
    """The first process outlasts the time-out, once where that is allowed and once where it is not."""
    world.gather("both are here")
    hasty = join_world("cpu", timeout=2)
    found = [hasty.on_main(lambda: time.sleep(2.5) or "waited", patient=True)]
    if not world.is_main:
        try:
            hasty.any(False)
        except UserError as error:
            found.append(str(error))
    world.gather("the first process has not answered")
    return found


def lose_a_process(world):
    trainer = toy_trainer(world.device)
    if world.rank == 2:
        os._exit(9)
    train(trainer, 1)


SCENARIOS = [even_shares, uneven_shares, two_backwards_or_none, half_precision, real_layers, dropout, overlap, resume]
SCENARIOS += [save_within_a_step, refusals, frozen_within_a_step]

if __name__ == "__main__":
    world, folder = join_world(sys.argv[1]), Path(sys.argv[2])
    results = {scenario.__name__: scenario(world, folder) for scenario in SCENARIOS}
    if world.size == 2:
        results |= {"sharded": sharded(world, folder), "hung": hung_peer(world, folder)}
    torch.save(results | {"backend": str(dist.get_backend())}, folder / f"{world.rank}.pt")
    world.gather("all have saved")
    if world.size == 3:
        lose_a_process(world)
