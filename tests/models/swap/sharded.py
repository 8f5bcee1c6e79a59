"""One of two processes that train swapped models under fully_shard: python -m tests.models.swap.sharded FOLDER RANK"""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import bert_engine
from tests.models.swap.models import batch, tiny

CASES = [("Bert", {}), ("ModernBert", {}), ("ModernBert", {"gradient_checkpointing": True})]


def model_and_batches(family):
    torch.manual_seed(0)
    return tiny(family), [batch(lengths=(11, 4, 7, 9)) for _ in range(4)]


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for inputs in batches:
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def layers_of(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def sharded(model, mesh):
    for layer in layers_of(model):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def refusal(call):
    try:
        call()
    except ValueError as error:
        return str(error)


def main(folder, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh, results = init_device_mesh("cpu", (2,)), {"losses": []}
    for family, options in CASES:
        model, batches = model_and_batches(family)
        halves = [{name: tensor.chunk(2)[rank] for name, tensor in inputs.items()} for inputs in batches]
        swapped = sharded(bert_engine.replace_layers(copy.deepcopy(model), **options), mesh)
        results["losses"].append(train(swapped, halves))
    results["restore"] = refusal(lambda: bert_engine.restore_layers(swapped))
    results["order"] = refusal(lambda: bert_engine.replace_layers(sharded(copy.deepcopy(model), mesh)))
    fully_shard(layers_of(bert_engine.replace_layers(model))[0].mlp, mesh=mesh)
    results["part"] = refusal(lambda: model(**halves[0]))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
