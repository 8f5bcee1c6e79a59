"""A pretraining step of ModernBERT-base under Muon on several GPUs, over the same step on one.

torchrun --nproc-per-node 8 -m benchmarks.distributed    measures it
python -m benchmarks.distributed                         measures its parts on one GPU, and estimates it
"""

import argparse
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import bert_engine
from benchmarks.masked_lm import Text, engine_step
from benchmarks.modern import CASES
from benchmarks.modern_peers import VOCABULARY
from benchmarks.optimizer import stand_in_backward
from benchmarks.timing import Step, compare, graphed, hardware, print_header, print_row
from bert_engine.models.build import build_model
from bert_engine.models.keys import config_from_keys
from bert_engine.runtime.distributed.sharding import Sharding
from bert_engine.runtime.distributed.world import World, choose_device

LENGTH, MACHINE = 1024, 8  # tokens of a row; GPUs of a machine
LOST_BESIDE_NCCL = 0.2  # of the time for which NCCL holds multiprocessors


class Cluster(NamedTuple):
    name: str
    gpus: int
    bus_bandwidth: float  # GB/s, as nccl-tests counts it
    shards: bool  # as `auto` decides


CLUSTERS = [
    Cluster("NVLink", 8, 370, True),
    Cluster("NVLink, and 400 Gb/s of InfiniBand a GPU", 64, 368, True),
    Cluster("PCIe 5", 8, 32, False),
    Cluster("PCIe 5, and 400 Gb/s of InfiniBand a machine", 64, 32, False),
]


class Update(NamedTuple):
    own: float  # milliseconds for the weights that the process updates
    rest: float  # for clearing the other gradients and rounding the other copies
    state_bytes: int  # of moments and fp32 weights
    gathered_bytes: int


def new_model(device: torch.device) -> torch.nn.Module:
    with device:
        return build_model(config_from_keys({"family": "modernbert", **CASES[0].keys()}, VOCABULARY, {"pad": 0}))


def new_step(rows: int, device: torch.device, shard: bool = False) -> Step:
    text = Text.random(rows, LENGTH, VOCABULARY, 30, device)
    return engine_step(new_model(device), text, optimizer={"name": "muon"}, shard=shard)


def time_in_lockstep(step: Step, calls: int = 20) -> float:
    """Returns the median milliseconds. Every process makes as many calls."""
    turns = []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        turns.append((time.perf_counter() - start) * 1000 / calls)
    return statistics.median(turns[1:])


def measure(rows: int, device: torch.device) -> None:
    with mock.patch.dict(os.environ):
        del os.environ["RANK"]  # An Engine then joins no other.
        times = {"each GPU alone": time_in_lockstep(new_step(rows, device))}
    for shard in (False, True):
        times[f"together, shard: {str(shard).lower()}"] = time_in_lockstep(new_step(rows, device, shard))
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} x {hardware(device)}, {rows} x {LENGTH} tokens each\n")
        print_header(["", "ms", "Speed kept"])
        for name, ms in times.items():
            print_row([name, f"{ms:.1f}", f"{times['each GPU alone'] / ms:.0%}"])


@contextmanager
def as_one_of_a_machine(rank: int) -> Iterator[None]:
    """An Engine inside takes that rank's share, and its collectives do nothing."""
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    with (
        mock.patch.object(World, "local_group", lambda _: (rank, MACHINE, None)),
        mock.patch.object(Sharding, "add_up"),
        mock.patch.object(Sharding, "start_gathering_weights", return_value=[]),
    ):
        yield


def time_update(rule: str, device: torch.device, shard: bool) -> Update:
    model = new_model(device)
    trainer: Any = bert_engine.Engine(model, {"optimizer": {"name": rule}, "shard": shard}, shards_weights=True)
    fill, optimizer = stand_in_backward(list(model.parameters())), trainer._optimizer

    def backward() -> None:
        fill()
        trainer._parameters.totals.fill_(1)

    def both() -> None:
        backward()
        optimizer.launch(leaves_stale=True)  # as in a run

    steps = {"backward": backward, "all": both, "rest": optimizer._kernels.finish}
    ms = compare({name: graphed(step) for name, step in steps.items() if shard or name != "rest"}, device, 0.1, 3)
    state = [one for slot in trainer._parameters.slots for one in (slot.weight, slot.master, slot.mean, slot.variance)]
    state_bytes = sum(one.nbytes for one in state if one is not None and one.dtype == torch.float32)
    rest, gathered = ms.get("rest", 0), sum(parameter.nbytes for parameter in model.parameters())
    return Update(ms["all"] - ms["backward"] - rest, rest, state_bytes, gathered)


def estimated_ms(cluster: Cluster, step: float, whole: Update, share: Update, sizes: list[int]) -> float:
    """The largest gradient, the embeddings', is the last, so its sum overlaps nothing."""
    ms_a_byte = 2 * (cluster.gpus - 1) / cluster.gpus / cluster.bus_bandwidth / 1e6
    passes, beside = step - whole.own, (sum(sizes) - max(sizes)) * ms_a_byte
    backward = max(passes * 2 / 3 + LOST_BESIDE_NCCL * beside, beside)
    gather = share.gathered_bytes * (MACHINE - 1) / MACHINE / cluster.bus_bandwidth / 1e6
    update = share.own + share.rest + gather if cluster.shards else whole.own
    return passes / 3 + backward + max(sizes) * ms_a_byte + update


def estimate(rows: int, device: torch.device) -> None:
    few = max(1, rows // MACHINE)
    steps = compare({str(count): new_step(count, device) for count in (rows, few)}, device, 0.6, 3)
    print(f"{hardware(device)}: " + ", ".join(f"{n} x {LENGTH} tokens take {ms:.1f} ms" for n, ms in steps.items()))
    print_header(["Update", "Whole, ms", "The slower share, ms", "Clearing and rounding, ms", "State, MB", "Share, MB"])
    for rule in ("adamw", "muon"):
        whole, shares = time_update(rule, device, shard=False), []
        for rank in (0, MACHINE - 1):
            with as_one_of_a_machine(rank):
                shares.append(time_update(rule, device, shard=True))
        share, megabytes = max(shares), [whole.state_bytes / 1e6, max(one.state_bytes for one in shares) / 1e6]
        print_row([rule, *(f"{ms:.2f}" for ms in (whole.own, share.own, share.rest)), *map(round, megabytes)])

    sizes = [parameter.nbytes for parameter in new_model(device).parameters()]
    print(f"\n{sum(sizes) / 1e6:.0f} MB of gradients, {max(sizes) / 1e6:.0f} of them the embeddings'")
    print_header(["GPUs", "Joined by", *(f"Speed kept at {count} rows a GPU" for count in steps)])
    a_row = steps[str(rows)] / rows
    for cluster in CLUSTERS:
        kept = (a_row * int(count) / estimated_ms(cluster, ms, whole, share, sizes) for count, ms in steps.items())
        print_row([cluster.gpus, cluster.name, *(f"{part:.0%}" for part in kept)])
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=32, help="of a step, on each GPU")
    rows, device = parser.parse_args().rows, choose_device("cuda", None)
    torch.cuda.set_device(device)
    (measure if "RANK" in os.environ else estimate)(rows, device)


if __name__ == "__main__":
    main()
