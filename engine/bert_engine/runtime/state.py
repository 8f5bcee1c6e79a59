"""Moves the Engine's tensors into a checkpoint and out of it."""

import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bert_engine.runtime import checkpoint
from bert_engine.runtime.checkpoint import memory_of
from bert_engine.runtime.distributed.sharding import Sharding
from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.parameters import Parameters
from bert_engine.runtime.slots import Slot, bits_of
from bert_engine.support.errors import UserError

_PER_PARAMETER = ("mean", "variance", "updates")
_TOTALS = "totals"

Copy = Callable[[Tensor], Tensor]


class State:
    """A checkpoint's tensors are whole and in the parameters' shapes, however many processes hold them, and how.

    Every process makes the same calls. What they collect, only the first one gets, as a `copy` of each tensor.
    """

    def __init__(self, parameters: Parameters, world: World, sharding: Sharding | None) -> None:
        self._parameters, self._world, self._sharding = parameters, world, sharding

    def collect_weights(self, left_out: Collection[str], copy: Copy) -> dict[str, Tensor]:
        """Returns the module's `state_dict`, in which the names of a tied weight have one copy."""
        kept, masters = self._kept(left_out), self._slots_with_masters()
        distinct = {memory_of(weight): weight for weight in kept.values()}
        whole = ((key, self._whole(masters[key], "master") if key in masters else w) for key, w in distinct.items())
        copies = {key: copy(weight) for key, weight in whole if self._world.is_main}
        return {name: copies[memory_of(weight)] for name, weight in kept.items() if self._world.is_main}

    def collect_optimizer(self, half_done: bool, summed: bool, copy: Copy) -> dict[str, Tensor]:
        """A step that is `half_done` has its gradients saved too, which may be `summed` over the processes already."""

        def tensors() -> Iterator[tuple[str, Tensor]]:
            yield from ((f"{kind}/{slot.name}", self._whole(slot, kind)) for slot, kind in self._optimizer_tensors())
            for name, tensor in self._gradients().items() if half_done else ():
                if self._world.size > 1 and not summed:
                    dist.all_reduce(tensor := tensor.clone())
                yield name, tensor

        return {name: copy(tensor) for name, tensor in tensors() if self._world.is_main}

    def untrained(self) -> dict[str, Tensor]:
        """Returns the entries of the `state_dict` whose parameters have never been trained."""
        untrained = {id(slot.parameter) for slot in self._parameters.slots if slot.mean is None}
        named = self._parameters.module.state_dict(keep_vars=True)
        return {name: weight.detach() for name, weight in named.items() if id(weight) in untrained}

    def sizes(self, left_out: Collection[str]) -> list[int]:
        """Returns the bytes of each tensor that is collected between steps."""
        masters, distinct = self._slots_with_masters(), {memory_of(w): w for w in self._kept(left_out).values()}
        weights = [weight.nbytes * (2 if key in masters else 1) for key, weight in distinct.items()]
        pairs = self._optimizer_tensors()
        return weights + [slot.updates.nbytes if kind == "updates" else 4 * slot.weight.numel() for slot, kind in pairs]

    def read(self, folder: checkpoint.Folder, optimizer: str) -> checkpoint.Contents:
        """Returns what the checkpoint holds, once that is known to fit."""
        manifest = checkpoint.read_manifest(folder)
        if (theirs := manifest.engine["optimizer"]["name"]) != optimizer:
            raise UserError(f"optimizer.name is {optimizer}, but the checkpoint in {folder} was made with {theirs}")
        weights = checkpoint.read_tensors(folder, manifest, "weights")
        _check_weights_fit(self._parameters.module, weights, manifest.left_out, folder)
        saved = checkpoint.read_tensors(folder, manifest, "optimizer")
        for slot in self._parameters.slots:
            was_muon, is_muon = f"variance/{slot.name}" not in saved, slot.variance is None
            if f"mean/{slot.name}" in saved and slot.gradient is not None and was_muon != is_muon:
                now, then = ("takes", "did not") if is_muon else ("does not take", "did")
                raise UserError(
                    f"{slot.name} {now} muon, but {then} in the checkpoint in {folder}; check optimizer.groups"
                )
        return checkpoint.Contents(manifest.step, manifest.engine, manifest.notes, weights, saved, manifest.left_out)

    def load_weights(self, contents: checkpoint.Contents) -> None:
        self._parameters.module.load_state_dict(contents.weights, strict=not contents.left_out)
        masters = self._slots_with_masters()
        for name, weight in self._kept(contents.left_out).items():
            if slot := masters.get(memory_of(weight)):
                cast(Tensor, slot.master).copy_(slot.own(contents.weights[name]))

    def load_optimizer(self, saved: Mapping[str, Tensor]) -> None:
        """A parameter that had never been trained starts afresh. The first process takes over a half-done step."""
        for slot in self._parameters.slots:
            if slot.gradient is None:
                slot.mean = slot.variance = None
            for kind in _PER_PARAMETER:
                tensor, value = getattr(slot, kind), saved.get(f"{kind}/{slot.name}")
                if tensor is not None:
                    tensor.zero_() if value is None else tensor.copy_(value if kind == "updates" else slot.own(value))
                elif value is not None:  # Frozen now, but it may be trained again.
                    setattr(slot, kind, value.to(self._world.device, copy=True))
        self._parameters.clear_gradients()
        for name, tensor in self._gradients().items():
            if self._world.is_main and name in saved:
                tensor.copy_(saved[name])

    def _kept(self, left_out: Collection[str]) -> dict[str, Tensor]:
        return {name: weight for name, weight in _weights(self._parameters.module).items() if name not in left_out}

    def _slots_with_masters(self) -> dict[Hashable, Slot]:
        return {memory_of(slot.weight): slot for slot in self._parameters.slots if slot.master is not None}

    def _optimizer_tensors(self) -> list[tuple[Slot, str]]:
        trained = (slot for slot in self._parameters.slots if slot.mean is not None)
        return [(slot, kind) for slot in trained for kind in _PER_PARAMETER if getattr(slot, kind) is not None]

    def _whole(self, slot: Slot, kind: str) -> Tensor:
        tensor = getattr(slot, kind)
        return self._sharding.whole(slot, tensor) if self._sharding and kind != "updates" else tensor

    def _gradients(self) -> dict[str, Tensor]:
        slots = self._parameters.slots
        gradients = {f"gradient/{slot.name}": slot.gradient for slot in slots if slot.gradient is not None}
        return gradients | {_TOTALS: self._parameters.totals}


def checksum(weight: Tensor) -> int:
    """Sums the values as bf16, so that it holds whether a frozen weight is kept in that type or in fp32."""
    bits = bits_of(weight.bfloat16()).reshape(weight.shape[:1].numel(), weight.shape[1:].numel())
    return zlib.crc32(torch.cat([bits.sum(0), bits.sum(1)]).cpu().numpy().tobytes())


def _weights(module: nn.Module) -> dict[str, Tensor]:
    weights = module.state_dict()
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"a checkpoint holds tensors alone; the module's {name} is a {type(value).__name__}")
    return weights


def _check_weights_fit(
    module: nn.Module, weights: Mapping[str, Tensor], left_out: Mapping[str, int], source: object
) -> None:
    needed = _weights(module)
    problems = [f"it lacks {name}" for name in needed if name not in weights and name not in left_out]
    problems += [f"the module has no {name}" for name in (*weights, *left_out) if name not in needed]
    problems += [
        f"{name} must be {list(tensor.shape)}, and is {list(weights[name].shape)} there"
        for name, tensor in needed.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    problems += [
        f"the frozen {name}, which it leaves out, had other values"
        for name, saved in left_out.items()
        if name in needed and checksum(needed[name]) != saved
    ]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(f"the checkpoint in {source} is of another model: {'; '.join(problems[:3])}{more}")
