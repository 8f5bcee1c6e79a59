"""The processes of a run, and this one's device."""

import atexit
import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from bert_engine.runtime.distributed import network
from bert_engine.support.errors import UserError, first_line

T = TypeVar("T")

PEER_TIMEOUT = 1800.0  # seconds
# For work of any length, such as tokenizing. A process that dies closes its connections, which ends any wait.
_PATIENCE = timedelta(days=365)


class PeerTimeout(UserError):
    """Another process has not answered in time."""


@dataclass(frozen=True)
class World:
    """Its collectives run on the CPU, so none of them waits for a GPU. Every process must make the same calls."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None  # None outside torchrun
    patient_group: Any = None  # the same processes, with no time-out
    timeout: float = PEER_TIMEOUT
    local_size: int = 1  # the processes of each machine; all of them where machines have one each, or unequal numbers

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def distributed(self) -> bool:
        return self.group is not None

    def local_group(self) -> tuple[int, int, Any]:
        """Returns this process's rank among those of `local_size`, their number and their group. All call it."""
        group = None if self.local_size == self.size else _subgroup(dist.group.WORLD, self.local_size, self.timeout)
        return self.rank % self.local_size, self.local_size, group

    def gather(self, value: T) -> list[T]:
        """Returns each process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with self.waiting():
                dist.all_gather_object(values, value, self.group)
        return values

    def any(self, flag: bool) -> bool:
        """Returns whether `flag` is set in any process."""
        return any(self.gather(flag))

    def on_all(self, action: Callable[[], T], patient: bool = False) -> T:
        """Runs `action` in every process. A UserError in one is raised in all. `patient` lifts the time-out."""
        world = replace(self, group=self.patient_group) if patient else self
        try:
            result = action()
        except PeerTimeout:
            raise
        except UserError as error:
            world.gather(error)
            raise
        for failure in world.gather(None):
            if failure is not None:
                raise failure
        return result

    def on_main(self, action: Callable[[], T], patient: bool = False) -> T:
        """Runs `action` in the first process, while the others wait. All get its result, or its UserError."""
        result: Any = self.on_all(action if self.is_main else lambda: None, patient)
        return self.gather(result)[0]

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Goes around a collective, and turns gloo's time-out into an error that says what to do."""
        try:
            yield
        except RuntimeError as error:
            if not re.search("timed out|timeout", str(error), re.IGNORECASE):
                raise
            raise PeerTimeout(
                f"process {self.rank} gave up waiting for another, which hangs or is too slow. Training can go on from "
                f"its last checkpoint; to wait for longer, raise peer_timeout (now {self.timeout:g} seconds)"
            ) from error


def join_world(device: str = "auto", home: torch.device | None = None, timeout: float = PEER_TIMEOUT) -> World:
    """Starts torch's process group under torchrun, unless there is one. `home` is where the model is now."""
    started = dist.is_available() and dist.is_initialized()
    chosen = choose_device(device, home)
    if not started and not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return World(chosen)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    with _connecting():
        groups = _connect("nccl" if chosen.type == "cuda" else "gloo", timedelta(seconds=timeout))
    world = World(chosen, dist.get_rank(), dist.get_world_size(), groups[0], groups[1], timeout)
    if chosen.type == "cuda" and dist.get_backend() == "nccl":
        _check_gpus_differ(world)
    sizes = set(world.gather(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    is_even = len(sizes) == 1 and max(sizes) > 1 and world.size % max(sizes) == 0
    return replace(world, local_size=max(sizes) if is_even else world.size)


def _connect(backend: str, timeout: timedelta) -> list[Any]:
    """Starts the default group unless there is one, and returns gloo groups with and without the time-out."""
    started = dist.is_initialized()
    if started:
        store, rank, size = cast(Any, dist.group.WORLD).get_group_store(), dist.get_rank(), dist.get_world_size()
    else:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        atexit.register(_leave)
    # torchrun's store outlives a restart of its processes.
    prefix = f"bert-engine/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    ours = dist.PrefixStore(f"{prefix}/network", store.clone())

    def connect() -> list[Any]:
        if not started:
            theirs = dist.PrefixStore(f"{prefix}/groups", store)
            dist.init_process_group(backend, store=theirs, rank=rank, world_size=size, timeout=timeout)
        return [_side_group(dist.group.WORLD, limit) for limit in (timeout, _PATIENCE)]

    network.choose_interface(ours, rank, size)
    return network.connect_or_fail_together(ours, rank, connect)


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(
            "the processes cannot reach each other. Check that all have started, and that each machine reaches "
            f"MASTER_ADDR ({os.environ.get('MASTER_ADDR')}). If they are joined by another network than that, set "
            f"GLOO_SOCKET_IFNAME on each to its interface, such as eth0. ({first_line(error):.300})"
        ) from error


def choose_device(name: str, home: torch.device | None) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    index = None if name == "auto" else torch.device(name).index
    if (index or 0) >= count:
        found = f"{count}, numbered from 0" if count else "none"
        raise UserError(
            f"device is {name}, but of GPUs torch finds {found}; use auto or cpu, or ask `bert-engine doctor`"
        )
    if index is not None:
        return torch.device("cuda", index)
    if "LOCAL_RANK" in os.environ:
        # A scheduler may show each process its own GPU alone.
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % count)
    return home if home and home.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def _check_gpus_differ(world: World) -> None:
    """NCCL lets processes share a GPU only if it takes them for different hosts, which is a way to test on one."""
    gpus = world.gather((os.environ.get("NCCL_HOSTID"), str(torch.cuda.get_device_properties(world.device).uuid)))
    if len(set(gpus)) < world.size:
        raise UserError(
            f"each process needs a GPU of its own; got {world.size} processes on {len(set(gpus))}. "
            "Lower torchrun's --nproc-per-node, and leave device at auto"
        )


@functools.lru_cache(maxsize=4)
def _side_group(default_group: object, timeout: timedelta) -> Any:
    """Returns a gloo group of all processes. The default group is part of the key, since it ends with that."""
    return dist.new_group(backend="gloo", timeout=timeout)


@functools.lru_cache(maxsize=4)
def _subgroup(default_group: object, size: int, timeout: float) -> Any:
    return dist.new_subgroups(size, timeout=timedelta(seconds=timeout))[0]


def _leave() -> None:
    _subgroup.cache_clear()
    _side_group.cache_clear()
    # NCCL's shutdown may wait for the other processes, which after an error here would be waiting for this one.
    if dist.is_initialized() and (dist.get_backend() == "gloo" or dist.get_world_size() == 1):
        dist.destroy_process_group()
