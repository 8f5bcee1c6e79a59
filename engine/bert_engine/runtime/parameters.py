"""A module's parameters with what the Engine keeps for each, following whatever the user does to the module."""

import math
from collections.abc import Collection
from typing import cast

import torch
from torch import Tensor, nn

from bert_engine.ops.amp import NO_GRADIENT
from bert_engine.runtime import checks, fp8_copies, preparation
from bert_engine.runtime.distributed import replicas
from bert_engine.runtime.distributed.reduction import Reduction
from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.optimizers.optimizer import Optimizer
from bert_engine.runtime.precision import HALF_TYPES
from bert_engine.runtime.slots import Slot
from bert_engine.support.torch_private import own_modules, own_parameters, versions_of

# The weight of gradients that were zeroed in place: nothing beside any other, but the step is taken, as torch takes it.
_WEIGHT_OF_ZEROS = 2.0**-60


class Parameters:
    """Keeps `optimizer` bound to `slots`. `generation` changes when any of their memory may have moved."""

    def __init__(self, module: nn.Module, world: World, precision: str, optimizer: Optimizer) -> None:
        self.module, self._world, self._optimizer = module, world, optimizer
        self._half_type, self._keeps_fp8 = HALF_TYPES.get(precision), precision == "fp8"
        self.slots: list[Slot] = []
        self.reduction: Reduction | None = None
        self.generation = 0
        self.rewrites = 0  # how often `stale` was cleared, or the copies were rounded anew after an edit
        self.stale: Collection[Tensor] = ()  # the gradients that the last update has not cleared
        self._versions: list[int] = []  # the parameters', when the copies were last rounded
        self._gradient_versions: list[int] | None = None  # after the last backward; None between steps
        self._leaving: list[Slot] = []  # frozen since a backward of this step reached them; torch updates those too
        self.totals = torch.zeros(2, device=world.device)  # the sum of the step's weights, and of its weighted losses
        self._replicated: list[nn.Parameter] = []  # those that were trained when the processes last made theirs equal
        self._module_buffers: list[tuple[nn.Module, str]] = []
        self._bind()

    def clear_gradients(self) -> None:
        for gradient in self._gradients:
            gradient.fill_(NO_GRADIENT)
        self.totals.zero_()
        self._gradient_versions, self.stale = None, ()

    def scale_gradients(self, factor: Tensor) -> None:
        for gradient in self._gradients:
            gradient.mul_(factor)
        if self._gradient_versions is not None:
            self.mark_gathered()

    def mark_gathered(self) -> None:
        """Notes that the Engine has added to the gradients, so that any further change is the user's."""
        self._gradient_versions = versions_of(self._gradients)

    def follow_module(self) -> None:
        """Takes in replaced, frozen and unfrozen parameters, and `.grad`s that were dropped, zeroed or replaced."""
        self._clear_stale()
        within_step = self._gradient_versions is not None
        edited = within_step and self._gradient_versions != versions_of(self._gradients)
        replaced = self._take_gradients()
        if within_step and (edited or replaced) and all(g.device == self.totals.device for g in self._gradients):
            self._drop_totals_of_nothing(keep_step=replaced < len(self._gradients))
        if self._describe_module() != self._description or not all(map(Tensor.is_set_to, self._all, self._weights)):
            self._bind()
        if within_step:
            self.mark_gathered()

    def round_copies(self, *, always: bool) -> None:
        """An edit through `.data` or NumPy leaves no trace, so only `always` is safe after code of the user's."""
        if self._has_copies and (always or self._versions != versions_of(self._all)):
            self._optimizer.round_copies()
            self.rewrites += 1
            self._versions = versions_of(self._all)

    def mark_updated(self) -> None:
        """Tells autograd, and any cache that goes by version, what the optimizer did through raw pointers."""
        self.round_copies(always=False)  # The optimizer rounds only those that it updates.
        torch.autograd.graph.increment_version(self._updated)
        self._versions, self._gradient_versions = versions_of(self._all), None
        if self._module_buffers:
            replicas.broadcast_buffers(self._module_buffers, self._world)
        if self._leaving:
            self._bind()

    def _clear_stale(self) -> None:
        self.rewrites += bool(self.stale)
        for gradient in self.stale:
            gradient.fill_(NO_GRADIENT)
        self.stale = ()

    def _take_gradients(self) -> int:
        """Puts each buffer back in the place of a `.grad` that is another. Returns how many were."""
        strays = [slot for slot in self.slots if slot.parameter.grad is not slot.gradient]
        for slot in strays:
            given, buffer = slot.parameter.grad, slot.gradient
            if buffer is not None:
                fits = given is not None and given.shape == buffer.shape
                buffer.copy_(cast(Tensor, given).detach()) if fits else buffer.fill_(NO_GRADIENT)
                if slot.parameter.is_set_to(slot.weight):  # If not, a new slot is about to be made.
                    slot.parameter.grad = buffer
        return sum(slot.gradient is not None for slot in strays)

    def _drop_totals_of_nothing(self, keep_step: bool) -> None:
        """Takes the micro-batches so far out of the mean if all gradients are zero, which the device decides."""
        nothing = nn.utils.get_total_norm([gradient for gradient in self._gradients if gradient.numel()], math.inf) == 0
        weight, loss = self.totals
        weight.copy_(torch.where(nothing, weight.clamp(max=_WEIGHT_OF_ZEROS * keep_step), weight))
        loss.masked_fill_(nothing, 0)

    def _describe_module(self) -> tuple[object, ...]:
        # From the modules' own tables: `module.parameters()` takes ten times as long, and this runs at every call.
        members = [id(member) for table in self._tables for member in table.values()]
        addresses = [gradient.data_ptr() for gradient in self._gradients]
        return members, addresses, [parameter.requires_grad for parameter in self._all]

    @torch.inference_mode(False)
    def _bind(self) -> None:
        checks.check_module(self.module)
        self._clear_stale()
        leaving = self._find_leaving()
        if self._optimizer.sharding:
            self._optimizer.sharding.restore_weights(self.slots)
        preparation.place_parameters(self.module, self._world.device, self._half_type)
        self._make_slots(leaving)
        self._all = [slot.parameter for slot in self.slots]
        if self._world.distributed:
            self._join_processes()
        with self._world.waiting():
            self._optimizer.bind(self.module, self.slots, self.totals, self.reduction)
        self._weights = [slot.weight for slot in self.slots]
        self.buffers = {id(slot.parameter): slot.buffers() for slot in self.slots}
        self._has_copies = any(slot.has_copies() for slot in self.slots)
        trained = [slot for slot in self.slots if slot.gradient is not None]
        self._gradients = [cast(Tensor, slot.gradient) for slot in trained]
        self._updated = [tensor for slot in trained for tensor in (slot.parameter, slot.copy) if tensor is not None]
        self.modules = list(self.module.modules())  # held, so that no newcomer takes one's id
        self._tables = [table for module in self.modules for table in (own_parameters(module), own_modules(module))]
        self._description = self._describe_module()
        self.generation += 1
        self.round_copies(always=True)

    def _find_leaving(self) -> set[int]:
        """Returns the ids of the frozen parameters that hold a gradient of this step, in any process."""
        frozen = [slot for slot in self.slots if slot.gradient is not None and not slot.parameter.requires_grad]
        if not frozen:
            return set()
        own = [self._gradient_versions is not None and slot.has_gathered() for slot in frozen]
        votes = zip(*self._world.gather(own), strict=True)
        return {id(slot.parameter) for slot, vote in zip(frozen, votes, strict=True) if any(vote)}

    def _make_slots(self, leaving: set[int]) -> None:
        """A parameter keeps its slot's state. A new one takes that of the one whose name and shape it took."""
        named = {name: p for name, p in self.module.named_parameters() if p.is_floating_point()}
        staying = {id(parameter) for parameter in named.values()}
        by_id = {id(slot.parameter): slot for slot in self.slots}
        by_name = {slot.name: slot for slot in self.slots if id(slot.parameter) not in staying}
        halved = preparation.half_precision_parameters(self.module)
        counts = torch.zeros(len(named), dtype=torch.int64, device=self._world.device)
        self.slots = []
        for (name, parameter), updates in zip(named.items(), counts, strict=True):
            slot = Slot(name, parameter, parameter.detach(), updates)
            earlier = by_id.get(id(parameter)) or by_name.get(name)
            if earlier and earlier.weight.shape == parameter.shape:
                slot.inherit(earlier)
            trains = parameter.requires_grad or (id(parameter) in leaving and parameter.dtype == torch.float32)
            slot.allocate(self._half_type if id(parameter) in halved else None, trains)
            self.slots.append(slot)
        if self._keeps_fp8:
            fp8_copies.allocate(self.module, self.slots)
        self._leaving = [slot for slot in self.slots if slot.gradient is not None and not slot.parameter.requires_grad]

    def _join_processes(self) -> None:
        """It needs the other processes only if other parameters are trained than before."""
        trained = [slot for slot in self.slots if slot.gradient is not None]
        if [id(slot.parameter) for slot in trained] != list(map(id, self._replicated)):
            replicas.broadcast_module(self.module, trained, self._world)
            self._replicated = [slot.parameter for slot in trained]
        self.reduction = Reduction(trained, self.totals)
        self.totals = self.reduction.totals
        self._module_buffers = replicas.saved_buffers(self.module) if self._world.size > 1 else []
