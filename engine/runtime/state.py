"""Moves the Engine's tensors into a checkpoint and out of it."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.errors import UserError
from engine.runtime.parameters import Parameters
from engine.runtime.world import World

_PER_PARAMETER = ("mean", "variance", "updates")
_TOTALS = "totals"


def check_processes_agree(parameters: Parameters, world: World) -> None:
    """Compares a checksum of each weight, taken on its device."""
    if world.size == 1:
        return
    sums = torch.stack([slot.weight.view(torch.int32).sum() for slot in parameters.slots])
    by_rank = world.gather(sums.tolist())
    for rank, theirs in enumerate(by_rank):
        for slot, first, other in zip(parameters.slots, by_rank[0], theirs, strict=True):
            if first != other:
                raise UserError(
                    f"{slot.name} differs between processes 0 and {rank}, so no checkpoint was saved. "
                    "Either one of them edited it, or a device is faulty; resume from the last checkpoint"
                )


def weights_to_save(module: nn.Module) -> dict[str, Tensor]:
    weights = module.state_dict()
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"a checkpoint holds tensors alone; the module's {name} is a {type(value).__name__}")
    return weights


def moments_to_save(parameters: Parameters) -> dict[str, Tensor]:
    trained = [slot for slot in parameters.slots if slot.mean is not None]
    return {f"{kind}/{slot.name}": getattr(slot, kind) for slot in trained for kind in _PER_PARAMETER}


def gradients_to_save(parameters: Parameters, needs_sum: bool) -> dict[str, Tensor]:
    """What a half-done step has gathered so far, over all processes."""
    tensors = _gathered(parameters)
    if needs_sum:
        for name, tensor in tensors.items():
            dist.all_reduce(total := tensor.clone())
            tensors[name] = total.cpu()
    return tensors


def check_weights_fit(module: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    needed = weights_to_save(module)
    problems = [f"it lacks {name}" for name in needed if name not in weights]
    problems += [f"the module has no {name}" for name in weights if name not in needed]
    problems += [
        f"{name} must be {list(tensor.shape)}, and is {list(weights[name].shape)} there"
        for name, tensor in needed.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(f"the checkpoint in {source} is of another model: {'; '.join(problems[:3])}{more}")


def load_optimizer(parameters: Parameters, saved: Mapping[str, Tensor], world: World) -> None:
    """A parameter that had never been trained starts afresh. The first process takes over a half-done step."""
    for slot in parameters.slots:
        for kind in _PER_PARAMETER:
            tensor, value = getattr(slot, kind), saved.get(f"{kind}/{slot.name}")
            if tensor is not None:
                tensor.zero_() if value is None else tensor.copy_(value)
            elif value is not None:  # Frozen now, but it may be trained again.
                setattr(slot, kind, value.to(world.device, copy=True))
    parameters.clear_gradients()
    for name, tensor in _gathered(parameters).items():
        if world.is_main and name in saved:
            tensor.copy_(saved[name])


def _gathered(parameters: Parameters) -> dict[str, Tensor]:
    gradients = {f"gradient/{slot.name}": slot.gradient for slot in parameters.slots if slot.gradient is not None}
    return gradients | {_TOTALS: parameters.totals}
