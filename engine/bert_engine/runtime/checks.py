"""What the Engine refuses or warns of: modules that it would train wrongly, and bad losses and weights."""

import itertools
import math
import numbers
import warnings
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bert_engine.layer.module import TransformerLayer


def check_kind(module: object) -> None:
    if not isinstance(module, nn.Module) or isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise TypeError(f"the Engine needs a torch.nn.Module that is not yet parallel; got {type(module).__name__}")
    # By name, since importing torch's sharding takes seconds.
    kinds = {kind.__name__ for part in (*module.modules(), *module.parameters()) for kind in type(part).__mro__}
    if sharded := kinds & {"FSDPModule", "FullyShardedDataParallel", "DTensor"}:
        raise TypeError(
            f"the Engine needs whole parameters, and this model is sharded by FSDP ({max(sharded)}). Give it the "
            "model without fully_shard; or call replace_layers, then fully_shard, and train with torch's optimizer"
        )


def check_module(module: nn.Module) -> None:
    """Refuses parameters that the Engine would train wrongly, and leaves the module as it was."""
    for name, parameter in module.named_parameters():
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            raise ValueError(f"the Engine needs parameters that have values; {name} has none yet")
        if parameter.dtype == torch.float64 or parameter.is_complex():
            raise TypeError(f"the Engine trains fp32 parameters; {name} is {parameter.dtype}. Call model.float() first")
    if not any(parameter.requires_grad and parameter.numel() for parameter in module.parameters()):
        raise ValueError(f"the Engine needs a parameter that requires a gradient; {type(module).__name__} has none")
    by_storage = defaultdict(list)
    for name, parameter in module.named_parameters():
        if parameter.numel():
            view = _View(name, parameter, start := int(parameter.storage_offset()), start + _span(parameter))
            by_storage[parameter.device, parameter.untyped_storage().data_ptr()].append(view)
    for views in by_storage.values():
        for one, other in itertools.combinations(views, 2):
            if _overlap(one, other) and (one.tensor.requires_grad or other.tensor.requires_grad):
                raise ValueError(
                    f"{one.name} and {other.name} are two parameters on the same memory, which the Engine cannot keep "
                    "tied. Give both modules the one Parameter, and take its transpose or slice in forward"
                )


class _View(NamedTuple):
    name: str
    tensor: Tensor
    start: int  # in its storage
    end: int


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _overlap(one: _View, other: _View) -> bool:
    """Returns whether the views share an element. Columns of one matrix are interleaved, and share none."""
    if one.start >= other.end or other.start >= one.end:
        return False
    marks = torch.zeros(max(one.end, other.end), dtype=torch.bool)
    first, second = (marks.as_strided(view.tensor.shape, view.tensor.stride(), view.start) for view in (one, other))
    first.fill_(True)
    return bool(second.any())


def checked_loss(loss: Tensor) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"the loss must be a tensor of one element; got {found}")
    if not loss.requires_grad:
        raise ValueError("the loss must require a gradient; this one is detached, or was computed under no_grad")
    return loss.reshape(()) if loss.dim() else loss


def checked_weight(weight: float | Tensor, device: torch.device) -> float | Tensor:
    """Returns the weight as a number. One on the GPU stays there, unread, since reading it would wait."""
    if isinstance(weight, Tensor) and weight.numel() == 1:
        if weight.is_cuda:
            return weight.detach().reshape(()).to(device, torch.float64)
        weight = weight.item()
    if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
        raise ValueError(f"weight must be the number of items that the loss is a mean over, 0 or more; got {weight!r}")
    return float(weight)


class EvalModeWarning:
    """Warns, once, where training would silently go without dropout. A forward with no backward may be evaluation."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._modes: tuple[bool, ...] = ()
        self._culprit: str | None = None
        self._has_warned = False

    def note_forward(self, modes: tuple[bool, ...]) -> None:
        """`modes` holds each submodule's `training`."""
        if modes != self._modes and not self._has_warned:
            resting = ((name, part) for name, part in self._module.named_modules() if not part.training)
            self._culprit = next((name for name, part in resting if not name or _would_drop_out(part)), None)
            self._modes = modes

    def note_backward(self) -> None:
        if self._culprit is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._culprit or 'the model'} is being trained in eval mode, so without dropout. from_pretrained "
                "leaves a model in that mode; call model.train() first",
                stacklevel=3,
            )


def _would_drop_out(module: nn.Module) -> bool:
    """A frozen part is in eval mode on purpose."""
    drops = any(_dropout_rate(part) > 0 and not part.training for part in module.modules())
    return drops and any(parameter.requires_grad for parameter in module.parameters())


def _dropout_rate(module: nn.Module) -> float:
    if isinstance(module, TransformerLayer):
        return max(module.config.attn_dropout_ratio, module.config.hidden_dropout_ratio)
    if isinstance(module, nn.MultiheadAttention):
        return module.dropout
    return module.p if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d) else 0
