"""A module's parameters with what the Engine keeps for each, following whatever the user does to the module."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.native import extension
from engine.ops.loans import Loan
from engine.runtime import preparation
from engine.runtime.reduction import Reduction
from engine.runtime.world import World

# What a gradient buffer rests at. The optimizer tells an unused parameter by it: see csrc/kernels/optimizer.h.
NO_GRADIENT = -0.0


@dataclass
class Slot:
    name: str
    parameter: nn.Parameter
    weight: Tensor  # the parameter's memory when the slot was made
    updates: Tensor  # how often it was updated: an element of `Parameters.updates`
    copy: Tensor | None = None  # in half precision
    gradient: Tensor | None = None  # None while frozen
    mean: Tensor | None = None  # the moments: None until it is first trained
    variance: Tensor | None = None

    def inherit(self, earlier: "Slot") -> None:
        self.updates.copy_(earlier.updates)
        self.copy, self.gradient, self.mean, self.variance = (
            earlier.copy,
            earlier.gradient,
            earlier.mean,
            earlier.variance,
        )

    def allocate(self, half_type: torch.dtype | None) -> None:
        if half_type is None or self.copy is None:
            self.copy = torch.empty_like(self.weight, dtype=half_type) if half_type else None
        if not self.parameter.requires_grad:
            self.gradient = None
        elif self.gradient is None:
            self.gradient = torch.full_like(self.weight, NO_GRADIENT)
        if self.gradient is not None and self.mean is None:
            self.mean, self.variance = torch.zeros_like(self.weight), torch.zeros_like(self.weight)
        self.parameter.grad = self.gradient

    def loan(self) -> Loan:
        # In DDP's buckets a gradient of odd size may be misaligned for the kernels. Autograd then adds to it.
        aligned = self.gradient is not None and self.gradient.data_ptr() % 16 == 0
        return Loan(self.copy, self.gradient if aligned else None)


class Parameters:
    """`kernels` is the fused optimizer over `slots`. `generation` changes when any of their memory may have moved."""

    def __init__(self, module: nn.Module, world: World, half_type: torch.dtype | None) -> None:
        self._module, self._world, self._half_type = module, world, half_type
        self.slots: list[Slot] = []
        self.reduction: Reduction | None = None
        self.generation = 0
        self._versions: list[int] = []  # the parameters', when the copies were last rounded
        # A step's totals are the gradient of a stand-in, so that they cross to the other processes with the rest.
        self._stand_in = nn.Parameter(torch.zeros(2, device=world.device))
        self._stand_in.grad = torch.zeros_like(self._stand_in)
        self._bind()

    @property
    def totals(self) -> Tensor:
        """The sum of the step's weights, and that of its weighted losses."""
        return cast(Tensor, self._stand_in.grad)

    def gradients(self) -> list[Tensor]:
        return [slot.gradient for slot in self.slots if slot.gradient is not None]

    def clear_gradients(self) -> None:
        for gradient in self.gradients():
            gradient.fill_(NO_GRADIENT)
        self.totals.zero_()

    def follow_module(self) -> None:
        """Takes in replaced, frozen and unfrozen parameters, and `.grad`s that were dropped or replaced."""
        if self._describe_module() != self._description or not all(map(Tensor.is_set_to, self._all, self._weights)):
            self._bind()
        for slot in self.slots:
            given = slot.parameter.grad
            if given is not slot.gradient and slot.gradient is not None:
                slot.gradient.fill_(NO_GRADIENT) if given is None else slot.gradient.copy_(given.detach())
                slot.parameter.grad = slot.gradient

    def round_copies(self, *, always: bool) -> None:
        """An edit through `.data` or NumPy leaves no trace, so only `always` is safe after code of the user's."""
        if self._copies and (always or self._versions != self._current_versions()):
            self.kernels.round_copies()
            self._versions = self._current_versions()

    def mark_updated(self) -> None:
        """Tells autograd, and any cache that goes by version, what the optimizer did through raw pointers."""
        self.round_copies(always=False)  # The optimizer rounds only those that it updates.
        torch.autograd.graph.increment_version(self._trained + self._copies)
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [parameter._version for parameter in self._all]

    def _describe_module(self) -> tuple[object, ...]:
        # From the modules' own tables: `module.parameters()` takes ten times as long, and this runs at every call.
        members = [id(member) for table in self._tables for member in table.values()]
        addresses = [gradient.data_ptr() for gradient in self.gradients()]
        return members, addresses, [parameter.requires_grad for parameter in self._all]

    @torch.inference_mode(False)
    def _bind(self) -> None:
        preparation.place_parameters(self._module, self._world.device)
        self._make_slots()
        self._all = [slot.parameter for slot in self.slots]
        self._weights = [slot.weight for slot in self.slots]
        self._trained = [parameter for parameter in self._all if parameter.requires_grad]
        if self._world.distributed:
            self._join_processes()

        native, decaying = extension(), preparation.decaying_parameters(self._module)
        self.kernels = native.Optimizer(
            [
                native.OptimizedParameter(s.weight, s.gradient, s.mean, s.variance, s.copy, id(s.parameter) in decaying)
                for s in self.slots
            ]
        )
        self.loans = {id(slot.parameter): slot.loan() for slot in self.slots}
        self._copies = [slot.copy for slot in self.slots if slot.copy is not None]
        self._modules = list(self._module.modules())  # held, so that no newcomer takes one's id
        self._tables = [table for module in self._modules for table in (module._parameters, module._modules)]
        self._description = self._describe_module()
        self.generation += 1
        self.round_copies(always=True)

    def _make_slots(self) -> None:
        """A parameter keeps its slot's state. A new one takes that of the one whose name and shape it took."""
        named = {name: p for name, p in self._module.named_parameters() if p.is_floating_point()}
        staying = {id(parameter) for parameter in named.values()}
        by_id = {id(slot.parameter): slot for slot in self.slots}
        by_name = {slot.name: slot for slot in self.slots if id(slot.parameter) not in staying}
        halved = preparation.half_precision_parameters(self._module)
        self.updates = torch.zeros(len(named), dtype=torch.int64, device=self._world.device)
        self.slots = []
        for (name, parameter), updates in zip(named.items(), self.updates, strict=True):
            slot = Slot(name, parameter, parameter.detach(), updates)
            earlier = by_id.get(id(parameter)) or by_name.get(name)
            if earlier and earlier.weight.shape == parameter.shape:
                slot.inherit(earlier)
            slot.allocate(self._half_type if id(parameter) in halved else None)
            self.slots.append(slot)

    def _join_processes(self) -> None:
        reduced = [self._stand_in, *self._trained]
        if self.reduction is None or not self.reduction.serves(reduced):
            self.reduction = Reduction(reduced)
            frozen = [parameter for parameter in self._module.parameters() if not parameter.requires_grad]
            for tensor in (*frozen, *self._module.buffers()):
                dist.broadcast(shared := tensor.data.contiguous(), src=0)
                if not tensor.is_contiguous():
                    tensor.data = shared
        for slot in self.slots:
            slot.gradient = slot.parameter.grad
