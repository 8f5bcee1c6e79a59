"""The Engine: trains any module with the fused optimizer, in mixed precision, on one device or several."""

import functools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.errors import UserError
from engine.ops.loans import lend
from engine.runtime import checkpoint, preparation, state
from engine.runtime.config import ConfigSource, read_config
from engine.runtime.graphs import Graphs
from engine.runtime.optimizer import Optimizer
from engine.runtime.parameters import Parameters
from engine.runtime.randomness import seeded
from engine.runtime.reports import PendingReport
from engine.runtime.world import join_world

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class _Progress:
    """How far this process is into a step."""

    micro_batches: int = 0  # finished ones
    forwards: Counter[bool] = field(default_factory=Counter)  # in this micro-batch, by whether they train
    begun: bool = False  # a backward has run
    reduced: bool = False  # the gradients are sums over all processes


class Engine:
    """Made by `initialize`. For each micro-batch: call it, then `backward`, then `step`."""

    def __init__(self, module: nn.Module, config: ConfigSource = None) -> None:
        if not isinstance(module, nn.Module) or isinstance(
            module, nn.DataParallel | nn.parallel.DistributedDataParallel
        ):
            raise TypeError(f"the Engine needs a torch.nn.Module that is not yet parallel; got {type(module).__name__}")
        self.module, self.config = module, read_config(config)
        self.world = join_world(self.config.device, home=next((p.device for p in module.parameters()), None))
        self.device = self.world.device
        automatic = "bf16" if self.device.type == "cuda" else "fp32"
        self.precision = automatic if self.config.precision == "auto" else self.config.precision
        self.steps = 0  # finished ones, skipped or not
        self._seed = self.config.seed
        self._progress = _Progress()
        self._parameters = Parameters(module, self.world, _HALF_TYPES.get(self.precision))
        preparation.set_layer_options(module, self.config.layer_options())
        self._optimizer = Optimizer(self._parameters, self.config, dynamic_loss_scale=self.precision == "fp16")
        self._graphs, self._graphs_generation = Graphs(self.device), self._parameters.generation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The module's forward, on the Engine's device, in its precision and with its random numbers."""
        args, kwargs = preparation.moved((args, kwargs), self.device)
        self._follow_module(untraceable_edits=True)
        with self._seeded(trains=torch.is_grad_enabled() and self.module.training), self._computing():
            return self.module(*args, **kwargs)

    def backward(self, loss: Tensor, weight: float | Tensor = 1) -> None:
        """`loss` is a mean over `weight` items. A step follows the mean over all items, on all devices."""
        weight = _checked_weight(weight, self.device)
        counts = isinstance(weight, Tensor) or weight > 0
        losses = [_checked_loss(loss).to(self.device)] if counts else []
        self._parameters.follow_module()
        self._begin(weight)
        self._backward(losses, weight, last=self._progress.micro_batches + 1 >= self.config.accumulation_steps)

    def step(self) -> PendingReport | None:
        """Ends a micro-batch. Each `accumulation_steps`-th call updates the weights, and returns that step's report."""
        if not self._progress.begun and self.world.size == 1:
            raise RuntimeError(
                "step() needs a backward(loss) of the Engine's before it; loss.backward() does not count"
            )
        self._begin(0)
        self._end_micro_batch()
        return self.update() if self._progress.micro_batches >= self.config.accumulation_steps else None

    def save_checkpoint(self, folder: checkpoint.Folder, notes: Mapping[str, Any] | None = None) -> None:
        """Every process calls it, and the first one writes. `notes` is JSON of the caller's."""
        self._parameters.follow_module()
        state.check_processes_agree(self._parameters, self.world)
        progress, weights = self._progress, state.weights_to_save(self.module)
        tensors = state.moments_to_save(self._parameters)
        half_done = self.world.any(progress.begun)
        if half_done:
            tensors |= state.gradients_to_save(self._parameters, needs_sum=self.world.size > 1 and not progress.reduced)
        own = {
            "seed": self._seed,
            "micro_batches": progress.micro_batches,
            "half_done": half_done,
            "scalars": self._optimizer.scalars_to_save(),
            "optimizer": self.config.optimizer.model_dump(),
            "schedule": self.config.schedule.model_dump(),
        }
        self.world.on_main(
            lambda: checkpoint.write_checkpoint(
                folder, step=self.steps, engine=own, notes=dict(notes or {}), weights=weights, optimizer=tensors
            )
        )

    def load_checkpoint(self, folder: checkpoint.Folder) -> dict[str, Any]:
        """Every process calls it, however many saved. Returns the notes. An error leaves the Engine as it was."""
        self._parameters.follow_module()
        manifest, weights, tensors = self.world.on_all(lambda: self._read(folder))
        self.module.load_state_dict(weights)
        self._follow_module(untraceable_edits=True)
        state.load_optimizer(self._parameters, tensors, self.world)
        self._optimizer.load_scalars(manifest.engine["scalars"])
        self.steps, self._seed = manifest.step, manifest.engine["seed"]
        self._progress = _Progress(manifest.engine["micro_batches"], begun=manifest.engine["half_done"])
        return manifest.notes

    # For the pretraining loop, which cuts up its own steps and edits no weight behind the Engine's back.

    @property
    def can_capture(self) -> bool:
        return self.device.type == "cuda" and not self.world.distributed

    def accumulate(
        self, loss_of: Callable[..., Tensor], *inputs: Any, share: float, last: bool, graph: Hashable = None
    ) -> None:
        """The forward and backward of `loss_of(*inputs)`, one of any number of micro-batches before an `update`.

        The shares of a step, over all processes, add up to about 1. `last` starts the reduction, so `update` must
        follow. `graph` names a CUDA graph to run it from: it must tell apart all that the graph would bake in.
        """
        self._follow_module(untraceable_edits=False)
        if share > 0:
            work = functools.partial(self._forward_and_backward, loss_of, last)
            inputs = (torch.full((), share, dtype=torch.float64, device=self.device), *inputs)
            with self._seeded(trains=True):
                if graph is not None and self.can_capture:
                    self._graphs.run((graph, self.module.training), work, inputs)
                else:
                    work(*inputs)
        self._progress.begun = True
        self._end_micro_batch()

    def update(self) -> PendingReport:
        """Ends the step. Every process calls it, also one that had no micro-batch."""
        self._parameters.follow_module()
        if not self._progress.reduced:
            self._backward([], 0, last=True)
        report = self._optimizer.step(self.config.rate(self.steps))
        self.steps += 1
        self._progress = _Progress()
        self._optimizer.raise_if_diverged()
        return report

    def abandon_step(self) -> None:
        """Goes back to the end of the last finished step."""
        self._parameters.clear_gradients()
        self._progress = _Progress()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For calls of the module that have no effect on training, and need no other process."""
        modes = [(module, module.training) for module in self.module.modules()]
        self._follow_module(untraceable_edits=True)
        self.module.eval()
        try:
            with torch.no_grad(), self._seeded(trains=False), self._computing():
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def _follow_module(self, *, untraceable_edits: bool) -> None:
        self._parameters.follow_module()
        self._parameters.round_copies(always=untraceable_edits)
        if self._graphs_generation != self._parameters.generation:
            self._graphs, self._graphs_generation = Graphs(self.device), self._parameters.generation

    def _seeded(self, *, trains: bool) -> AbstractContextManager[None]:
        """A second forward of a micro-batch gets other dropout than the first, and an evaluation shifts neither."""
        progress = self._progress
        progress.forwards[trains] += 1
        position = (self.steps, progress.micro_batches, self.world.rank, trains, progress.forwards[trains])
        return seeded(self.device, self._seed, *position)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        half_type = _HALF_TYPES.get(self.precision)
        # No cache of casts, which a CUDA graph cannot have.
        autocast = torch.autocast(self.device.type, half_type, enabled=half_type is not None, cache_enabled=False)
        with autocast, lend(self._parameters.loans):
            yield

    def _forward_and_backward(self, loss_of: Callable[..., Tensor], last: bool, weight: Tensor, *inputs: Any) -> None:
        with self._computing():
            loss = loss_of(*inputs)
        self._backward([_checked_loss(loss)], weight, last)

    def _begin(self, weight: float | Tensor) -> None:
        """The very first micro-batch is all that there is to guess a step's weight from."""
        if self.steps == 0 and not self._progress.begun:
            total = torch.zeros((), device=self.device) + weight * self.config.accumulation_steps
            if self.world.size > 1:
                dist.all_reduce(total)
            self._optimizer.expect_weight(total)
        self._progress.begun = True

    def _backward(self, losses: list[Tensor], weight: float | Tensor, last: bool) -> None:
        parameters = self._parameters
        if self._progress.reduced and not self.world.is_main:
            parameters.clear_gradients()  # A further backward: what was summed already must count once.
        seeds = [self._optimizer.weigh(loss, weight) for loss in losses]
        with lend(parameters.loans):
            if last and parameters.reduction:
                parameters.reduction.backward(losses, seeds)
                self._progress.reduced = True
            elif losses:
                torch.autograd.backward(losses, seeds)

    def _end_micro_batch(self) -> None:
        self._progress.micro_batches += 1
        self._progress.forwards.clear()

    def _read(self, folder: checkpoint.Folder) -> tuple[checkpoint.Manifest, dict[str, Tensor], dict[str, Tensor]]:
        manifest = checkpoint.read_manifest(folder)
        ours, theirs = self.config.optimizer.name, manifest.engine["optimizer"]["name"]
        if ours != theirs:
            raise UserError(f"optimizer.name is {ours}, but the checkpoint in {folder} was made with {theirs}")
        weights = checkpoint.read_tensors(folder, manifest, "weights")
        state.check_weights_fit(self.module, weights, folder)
        return manifest, weights, checkpoint.read_tensors(folder, manifest, "optimizer")


def initialize(model: nn.Module, config: ConfigSource = None) -> Engine:
    """An Engine that trains `model`, which it moves to its device. Under torchrun it joins the other processes."""
    return Engine(model, config)


def _checked_loss(loss: Tensor) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"the loss must be a tensor of one element; got {found}")
    if not loss.requires_grad:
        raise ValueError("the loss must require a gradient; this one is detached, or was computed under no_grad")
    return loss.reshape(()) if loss.dim() else loss


def _checked_weight(weight: float | Tensor, device: torch.device) -> float | Tensor:
    """One on the GPU stays there, unread, since reading it would wait."""
    if isinstance(weight, Tensor) and weight.numel() == 1:
        if weight.is_cuda:
            return weight.detach().reshape(()).to(device, torch.float64)
        weight = weight.item()
    if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
        raise ValueError(f"weight must be the number of items that the loss is a mean over, 0 or more; got {weight!r}")
    return float(weight)
