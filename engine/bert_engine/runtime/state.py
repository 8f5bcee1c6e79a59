"""Moves the Engine's tensors into a checkpoint and out of it."""

import zlib
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bert_engine.runtime import checkpoint
from bert_engine.runtime.distributed.sharding import Sharding
from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.parameters import Parameters
from bert_engine.runtime.slots import bits_of
from bert_engine.support.errors import UserError

_PER_PARAMETER = ("mean", "variance", "updates")
_TOTALS = "totals"

Copy = Callable[[Tensor], Tensor]


def collect_weights(parameters: Parameters, frozen: bool, copy: Copy) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Returns a `copy` of each weight to save, and the checksums of the frozen ones that are left out."""
    left_out = {} if frozen else {name: _checksum(weight) for name, weight in _untrained(parameters).items()}
    kept = {name: weight for name, weight in _weights(parameters.module).items() if name not in left_out}
    distinct = {checkpoint.memory_of(weight): weight for weight in kept.values()}
    copies = {memory: copy(weight) for memory, weight in distinct.items()}
    return {name: copies[checkpoint.memory_of(weight)] for name, weight in kept.items()}, left_out


def optimizer_tensors(parameters: Parameters, sharding: Sharding | None) -> Iterator[tuple[str, Tensor]]:
    """Yields the state in the parameters' shapes. Every process takes each tensor, which a GPU holds one at a time."""
    for slot in parameters.slots:
        for kind in _PER_PARAMETER if slot.mean is not None else ():
            if (tensor := getattr(slot, kind)) is not None:
                yield f"{kind}/{slot.name}", sharding.whole(slot, tensor) if sharding and kind != "updates" else tensor


def gradients_so_far(parameters: Parameters, needs_sum: bool) -> Iterator[tuple[str, Tensor]]:
    """Yields what a step that is half done has gathered in all processes."""
    for name, tensor in _gathered(parameters).items():
        if needs_sum:
            dist.all_reduce(tensor := tensor.clone())
        yield name, tensor


def tensor_sizes(parameters: Parameters, frozen: bool) -> list[int]:
    """Returns the bytes of each tensor of a checkpoint that is saved between steps."""
    left_out = {} if frozen else _untrained(parameters)
    kept = (weight for name, weight in _weights(parameters.module).items() if name not in left_out)
    sizes = list({checkpoint.memory_of(weight): weight.nbytes for weight in kept}.values())
    for slot in parameters.slots:
        if slot.mean is not None:
            sizes += [slot.updates.nbytes, *[slot.weight.nbytes] * (1 if slot.variance is None else 2)]
    return sizes


def read(
    folder: checkpoint.Folder, parameters: Parameters, optimizer: str
) -> tuple[checkpoint.Manifest, dict[str, Tensor], dict[str, Tensor]]:
    """Returns the manifest, the weights and the optimizer's tensors, once they are known to fit."""
    manifest = checkpoint.read_manifest(folder)
    if (theirs := manifest.engine["optimizer"]["name"]) != optimizer:
        raise UserError(f"optimizer.name is {optimizer}, but the checkpoint in {folder} was made with {theirs}")
    weights = checkpoint.read_tensors(folder, manifest, "weights")
    _check_weights_fit(parameters.module, weights, manifest.left_out, folder)
    saved = checkpoint.read_tensors(folder, manifest, "optimizer")
    for slot in parameters.slots:
        was_muon, is_muon = f"variance/{slot.name}" not in saved, slot.variance is None
        if f"mean/{slot.name}" in saved and slot.gradient is not None and was_muon != is_muon:
            now, then = ("takes", "did not") if is_muon else ("does not take", "did")
            raise UserError(f"{slot.name} {now} muon, but {then} in the checkpoint in {folder}; check optimizer.groups")
    return manifest, weights, saved


def load_optimizer(parameters: Parameters, saved: Mapping[str, Tensor], world: World) -> None:
    """A parameter that had never been trained starts afresh. The first process takes over a half-done step."""
    for slot in parameters.slots:
        if slot.gradient is None:
            slot.mean = slot.variance = None
        for kind in _PER_PARAMETER:
            tensor, value = getattr(slot, kind), saved.get(f"{kind}/{slot.name}")
            if tensor is not None:
                tensor.zero_() if value is None else tensor.copy_(value if kind == "updates" else slot.own(value))
            elif value is not None:  # Frozen now, but it may be trained again.
                setattr(slot, kind, value.to(world.device, copy=True))
    parameters.clear_gradients()
    for name, tensor in _gathered(parameters).items():
        if world.is_main and name in saved:
            tensor.copy_(saved[name])


def _weights(module: nn.Module) -> dict[str, Tensor]:
    weights = module.state_dict()
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"a checkpoint holds tensors alone; the module's {name} is a {type(value).__name__}")
    return weights


def _untrained(parameters: Parameters) -> dict[str, Tensor]:
    """Returns the entries of the `state_dict` whose parameters have never been trained."""
    untrained = {id(slot.parameter) for slot in parameters.slots if slot.mean is None}
    named = parameters.module.state_dict(keep_vars=True)
    return {name: weight.detach() for name, weight in named.items() if id(weight) in untrained}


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
        for name, checksum in left_out.items()
        if name in needed and _checksum(needed[name]) != checksum
    ]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(f"the checkpoint in {source} is of another model: {'; '.join(problems[:3])}{more}")


def _checksum(weight: Tensor) -> int:
    """Sums the values as bf16, so that it holds whether a frozen weight is kept in that type or in fp32."""
    bits = bits_of(weight.bfloat16()).reshape(weight.shape[:1].numel(), weight.shape[1:].numel())
    return zlib.crc32(torch.cat([bits.sum(0), bits.sum(1)]).cpu().numpy().tobytes())


def _gathered(parameters: Parameters) -> dict[str, Tensor]:
    gradients = {f"gradient/{slot.name}": slot.gradient for slot in parameters.slots if slot.gradient is not None}
    return gradients | {_TOTALS: parameters.totals}
