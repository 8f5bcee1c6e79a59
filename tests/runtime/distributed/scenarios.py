"""What each process of a test group runs. It saves what each scenario returned, for the tests to judge."""

import functools
import os
import random
import sys
import time
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_model
from torch import nn
from torch.utils.checkpoint import checkpoint

from bert_engine import Engine, initialize
from bert_engine.layer import fp8
from bert_engine.runtime.distributed.world import join_world
from bert_engine.support.errors import UserError
from tests.runtime.toys import batch, count, layer_gradients, layer_stack, micro_step, toy_trainer, train, weights

GROUPED = {"lr": 0.01, "layer_decay": 0.8, "groups": [{"match": "1.*", "name": "lamb", "weight_decay": 0.3}]}
RECIPES = {
    "adamw": {"precision": "fp32", "optimizer": GROUPED, "gradient_clipping": 0.001},
    "lamb": {"precision": "fp32", "optimizer": {"name": "lamb", "lr": 0.01}},
    "muon": {"precision": "fp32", "optimizer": {"name": "muon", "lr": 0.01}},
    "fp16": {"precision": "fp16"},
    "fp8": {"precision": "fp8", "optimizer": {"name": "muon"}},
}


def outcome(trainer, reports):
    return {"reports": [asdict(report) for report in reports], "weights": weights(trainer)}


def even_shares(world, folder, shard):
    trainer = toy_trainer(world.device, shard=shard, weights_seed=world.rank, accumulation_steps=2)
    return outcome(trainer, train(trainer, 20))


def uneven_shares(world, folder, shard):
    """In turn, one process has three micro-batches, or two and the next one has the third. The others have none."""
    trainer, reports = toy_trainer(world.device, shard=shard), []
    for step in range(20):
        x, labels = (tensor.to(world.device) for tensor in batch(step))
        owners = [step, step, step + step // 3 % 2]
        pieces = zip(owners, x.chunk(3), labels.chunk(3), strict=True)
        mine = [piece for owner, *piece in pieces if owner % world.size == world.rank]
        for piece in mine:
            trainer.accumulate(trainer.module, *piece, weight=count(piece[1]) / count(labels), last=piece is mine[-1])
        reports.append(trainer.update().result())
    return outcome(trainer, reports)


def two_backwards_or_none(world, folder, shard):
    """The first process has the whole batch, in two backwards before one `step`. The others have nothing."""
    trainer, reports = toy_trainer(world.device, shard=shard), []
    for step in range(20):
        for x, labels in zip(*(tensor.chunk(2) for tensor in batch(step)), strict=True):
            trainer.backward(trainer(x, labels), weight=count(labels) if world.is_main else 0)
        reports.append(trainer.step().result())
    return outcome(trainer, reports)


def half_precision(world, folder, shard):
    """The last process alone overflows, and alone uses a parameter. Then a layer is frozen for a step."""
    trainer = toy_trainer(world.device, shard=shard, precision="fp16")
    is_last = world.rank == world.size - 1
    trainer.backward(trainer(*batch(0)) * (1e9 if is_last else 0.1))
    reports = [trainer.step().result()]
    trainer.backward(trainer(*batch(0)) * 0.1 + (trainer.module.unused.bias.sum() if is_last else 0))
    reports.append(trainer.step().result())
    trainer.module.first.requires_grad_(False)
    trainer.backward(trainer(*batch(0)) * 0.1)
    return outcome(trainer, [*reports, trainer.step().result()])


def first_step(world):
    """In fp16, with large and unequal weights. One process takes the three calls, and the last has no rows."""
    trainer = toy_trainer(world.device, precision="fp16", accumulation_steps=9)
    if world.is_main:
        trainer.backward(trainer(*batch(0)) / 64, weight=3000)
    if world.rank == max(0, world.size - 2):
        trainer.accumulate(lambda *inputs: trainer.module(*inputs) / 64, *batch(1), weight=70_000)
    return asdict(trainer.update().result())


def frozen_within_a_step(world, folder, shard):
    """The last process has the first micro-batch, after which a part is frozen, and the first has the second."""
    trainer = toy_trainer(world.device, shard=shard)
    for step in range(2):
        if world.rank == world.size - 1:
            trainer.accumulate(trainer.module, *batch(2 * step))
        trainer.module.first.requires_grad_(False)
        if world.is_main:
            trainer.accumulate(trainer.module, *batch(2 * step + 1), last=True)
        trainer.update()
    return weights(trainer)


def fsdp(world):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    try:
        initialize(fully_shard(nn.Linear(4, 4), mesh=init_device_mesh(world.device.type, (world.size,))))
    except TypeError as error:
        return str(error)


def real_layers(world, folder, shard):
    return layer_gradients(world.device, parts=2, shard=shard)


def dropout(world):
    return initialize(nn.Sequential(nn.PReLU(), nn.Dropout()), {"device": world.device})(torch.ones(99)).tolist()


def overlap(world):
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


def resume(world, folder, shard):
    config = {"dropout": 0.3, "precision": "bf16", "optimizer": {"name": "muon"}}
    unbroken = toy_trainer(world.device, shard=shard, **config)
    train(unbroken, 3)
    unbroken.save_checkpoint(folder / "dropout")
    resumed = toy_trainer(world.device, shard=shard, weights_seed=1, **config)
    resumed.load_checkpoint(folder / "dropout")
    return [outcome(trainer, train(trainer, 3)) for trainer in (unbroken, resumed)]


def save_within_a_step(world, folder, shard):
    """After 10 steps and the first half of the next batch."""
    trainer = toy_trainer(world.device, shard=shard, accumulation_steps=2)
    train(trainer, 10)
    micro_step(trainer, *(tensor[:12].chunk(world.size)[world.rank] for tensor in batch(10)))
    trainer.save_checkpoint(folder / f"halfway-{shard}")


def refusals(world, folder, shard):
    trainer, messages = toy_trainer(world.device, shard=shard), []
    (folder / "file").touch()
    for edit, destination in [(0, "file"), (world.rank, "diverged")]:
        trainer.module.head.bias.data[2] += edit
        try:
            trainer.save_checkpoint(folder / destination)
        except UserError as error:
            messages.append(str(error))
    return messages


def hung_peer(world):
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


def recipes(world, folder, shard):
    """Real layers, from graphs on a GPU. The last process overflows in the second step."""
    results = {}
    for name, recipe in RECIPES.items():
        trainer = initialize(layer_stack(), {"device": world.device, "shard": shard, **recipe})
        rows = torch.randn(4, world.size, 2, 8, 128)[:, world.rank]
        rows[1, 0, 0, 0] *= torch.inf if world.rank == world.size - 1 else 1

        def loss_of(x, model=trainer.module):
            return model(x).float().sin().mean()

        reports = [trainer.train_step(loss_of, x, graph=True).result() for x in rows]
        assert reports[1].skipped
        results[name] = outcome(trainer, [reports[0], *reports[2:]])
    return results


def state_elements(world, folder, shard):
    counts = {}
    for rule in ("adamw", "muon"):
        model = nn.Sequential(nn.Embedding(999, 32), *(nn.Linear(32, 32) for _ in range(12)))
        trainer = initialize(model, {"device": world.device, "shard": shard, "optimizer": {"name": rule}})
        moments = [moment for slot in trainer._parameters.slots for moment in (slot.mean, slot.variance)]
        counts[rule] = sum(moment.untyped_storage().nbytes() // 4 for moment in moments if moment is not None)
    return counts


def changes(world, folder, shard):
    """Parts are frozen and thawed, and one process alone moves a weight and evaluates. Then a user saves it."""
    trainer = toy_trainer(world.device, shard=shard)
    model = trainer.module
    for part, trains in [(model.first, False), (model.head, False), (model.first, True), (model.head, True)]:
        train(trainer, 2)
        part.requires_grad_(trains)
    train(trainer, 1)
    if world.is_main:
        model.head.weight.data = model.head.weight.data.clone()
        with trainer.evaluating():
            pass
    train(trainer, 2)
    save_model(model, folder / f"changes-{world.rank}.safetensors")
    return load_file(folder / f"changes-{world.rank}.safetensors")


def resume_the_other_way(world, folder, shard):
    first, second = (toy_trainer(world.device, shard=way) for way in (shard, not shard))
    train(first, 3)
    first.save_checkpoint(folder / "other-way")
    second.load_checkpoint(folder / "other-way")
    train(second, 3)
    return weights(second)


def graphs_of_unequal_sizes(world, folder, shard):
    """In one step a process may warm up, capture, replay, run without a graph or have no rows, whatever the rest do."""
    results = []
    for graphs in (True, False):
        trainer = initialize(layer_stack(0.1), {"device": world.device, "shard": shard, "precision": "bf16"})
        sizes, reports = random.Random(world.rank), []

        def loss_of(x, model=trainer.module):
            return model(x).float().sin().mean()

        for _ in range(24 if world.device.type == "cuda" else 4):
            parts = [torch.randn(2, sizes.choice([4, 8, 16]), 128) for _ in range(sizes.choice([0, 1, 1, 2]))]
            for x in parts:
                graph = sizes.random() < 0.8 and graphs
                trainer.accumulate(loss_of, x, weight=x.shape[1], last=x is parts[-1], graph=graph)
            reports.append(trainer.update())
        results.append(outcome(trainer, [report.result() for report in reports]))
    return results


@mock.patch("bert_engine.runtime.optimizers.optimizer.LARGE_UPDATE", 1)
def overlapped_steps(world, folder, shard):
    """Each process takes such a step when it has a single micro-batch, whatever the rest do."""
    results = []
    for overlapped in (True, False):
        trainer = initialize(layer_stack(0.1), {"device": world.device, "shard": shard, "precision": "bf16"})
        trainer.owns_weights, counts, reports = True, random.Random(world.rank), []

        def loss_of(x, model=trainer.module):
            return model(x).float().sin().mean()

        for _ in range(16 if world.device.type == "cuda" else 2):
            parts = [torch.randn(2, 8, 128) for _ in range(counts.choice([0, 1, 1, 1, 2]))]
            for x in parts[:-1]:
                trainer.accumulate(loss_of, x, graph=True)
            short = counts.random() < 0.7
            step = functools.partial(trainer.run_step, short=short) if overlapped else trainer.train_step
            reports.append(step(loss_of, parts[-1], weight=1, graph=True) if parts else trainer.update())
        results.append(outcome(trainer, [report.result() for report in reports]))
    return results


def master_weights(world, folder, shard):
    """As in a run: from a checkpoint of its own, with a layer that is then frozen for a step."""
    config = {"device": world.device, "shard": shard, **RECIPES["fp8"], "gradient_clipping": 0}
    first, second = (Engine(layer_stack(), config, shards_weights=True) for _ in range(2))
    for trainer, trains in [(first, True), (first, True), (second, True), (second, False), (second, True)]:
        if trainer.steps == 0 < first.steps:
            first.save_checkpoint(folder / "masters")
            trainer.load_checkpoint(folder / "masters")
        trainer.module[0].requires_grad_(trains)
        trainer.train_step(lambda x, model=trainer.module: model(x).float().sin().mean(), torch.randn(2, 8, 128))
    fp32 = [weight for slot in second._parameters.slots for weight in (slot.weight, slot.master) if weight is not None]
    elements = sum(weight.numel() for weight in fp32 if weight.dtype == torch.float32)
    return {"weights": {name: weight.cpu() for name, weight in second.trained_weights().items()}, "fp32": elements}


def reentrant(world):
    """The gradients of the third step, with and without checkpointing."""
    results = []
    for run in (functools.partial(checkpoint, use_reentrant=True), lambda part, x: part(x)):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))
        trainer = initialize(model, {"device": world.device, "precision": "fp32"})
        for _ in range(3):
            trainer.backward(run(model[1:], model[0](torch.ones(600, device=world.device) * world.rank)).sum())
            gradients = [parameter.grad.cpu().clone() for parameter in model.parameters()]
            trainer.step()
        results.append(gradients)
    return results


def buffers(world):
    """A batch norm's statistics after three steps: the Engine's, and DDP's as its next forward would see them."""
    ours, theirs = (nn.BatchNorm1d(4).to(world.device) for _ in range(2))
    ours.register_buffer("cache", torch.zeros(1), persistent=False)
    trainer = initialize(ours, {"device": world.device, "precision": "fp32"})
    ours.cache = torch.zeros(world.rank + 1)
    parallel = nn.parallel.DistributedDataParallel(theirs)
    for x in torch.randn(3, 8, 4, device=world.device) + world.rank:
        trainer.train_step(lambda x: ours(x).sum(), x)
        parallel(x).sum().backward()
    parallel.eval()(x)
    return [{name: buffer.cpu() for name, buffer in norm.named_buffers() if name != "cache"} for norm in (ours, theirs)]


def other_parameters(world):
    try:
        initialize(nn.Linear(4, 4 + world.rank), {"device": world.device})
    except UserError as error:
        return str(error)


def lose_a_process(world):
    trainer = toy_trainer(world.device)
    if world.rank == 2:
        os._exit(9)
    train(trainer, 1)


BOTH_WAYS = [even_shares, uneven_shares, two_backwards_or_none, half_precision, real_layers, resume, save_within_a_step]
BOTH_WAYS += [refusals, frozen_within_a_step, recipes, state_elements, changes, resume_the_other_way]
BOTH_WAYS += [graphs_of_unequal_sizes, overlapped_steps, master_weights]
ONCE = [first_step, dropout, overlap, reentrant, other_parameters]
ONCE_ON_TWO_OR_THREE = [buffers, fsdp, hung_peer]  # torch's own wrappers take seconds to import.

if __name__ == "__main__":
    world, folder, fp8.LEAST_WORK = join_world(sys.argv[1]), Path(sys.argv[2]), 0
    results = {"backend": str(dist.get_backend())}
    for way in ("whole", "sharded"):
        results[way] = {scenario.__name__: scenario(world, folder, way == "sharded") for scenario in BOTH_WAYS}
    for scenario in ONCE + ONCE_ON_TWO_OR_THREE * (world.size in (2, 3)):
        results[scenario.__name__] = scenario(world)
    torch.save(results, folder / f"{world.rank}.pt")
    world.gather("all have saved")
    if world.size == 3:
        lose_a_process(world)
