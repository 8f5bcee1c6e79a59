"""Moves the Engine's tensors into a checkpoint and out of it."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bert_engine.runtime import checkpoint
from bert_engine.runtime.distributed.replicas import check_weights_agree
from bert_engine.runtime.distributed.sharding import Sharding
from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.parameters import Parameters
from bert_engine.runtime.slots import bits_of
from bert_engine.support.errors import UserError

_PER_PARAMETER = ("mean", "variance", "updates")
_TOTALS = "totals"


def collect(
    parameters: Parameters, world: World, sharding: Sharding | None, frozen: bool, half_done: bool, summed: bool
) -> dict[str, Any]:
    """The arguments of `write_checkpoint` that hold tensors. A step that is `half_done` has its gradients saved."""
    check_weights_agree(parameters.slots, world)
    weights = _weights(parameters.module)
    left_out = {} if frozen else _frozen_checksums(parameters)
    optimizer = {
        f"{kind}/{slot.name}": sharding.whole(slot, tensor).cpu() if sharding and kind != "updates" else tensor
        for slot in parameters.slots
        for kind in _PER_PARAMETER
        if slot.mean is not None and (tensor := getattr(slot, kind)) is not None
    }
    for name, tensor in _gathered(parameters).items() if half_done else ():
        if world.size > 1 and not summed:
            with world.waiting():
                dist.all_reduce(total := tensor.clone())
            tensor = total.cpu()
        optimizer[name] = tensor
    kept = {name: weight for name, weight in weights.items() if name not in left_out}
    return {"weights": kept, "optimizer": optimizer, "left_out": left_out}


def read(
    folder: checkpoint.Folder, parameters: Parameters, optimizer: str
) -> tuple[checkpoint.Manifest, dict[str, Tensor], dict[str, Tensor]]:
    """The manifest, the weights and the optimizer's tensors, once they are known to fit."""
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


def _frozen_checksums(parameters: Parameters) -> dict[str, int]:
    """For each name in the `state_dict` of a parameter that has never been trained."""
    untrained = {id(slot.parameter) for slot in parameters.slots if slot.mean is None}
    named = parameters.module.state_dict(keep_vars=True)
    return {name: _checksum(weight.detach()) for name, weight in named.items() if id(weight) in untrained}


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
    """Of the values as bf16, so that it holds whether a frozen weight is kept in that type or in fp32."""
    bits = bits_of(weight.bfloat16()).reshape(weight.shape[:1].numel(), weight.shape[1:].numel())
    return zlib.crc32(torch.cat([bits.sum(0), bits.sum(1)]).cpu().numpy().tobytes())


def _gathered(parameters: Parameters) -> dict[str, Tensor]:
    gradients = {f"gradient/{slot.name}": slot.gradient for slot in parameters.slots if slot.gradient is not None}
    return gradients | {_TOTALS: parameters.totals}
