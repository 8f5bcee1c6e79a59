"""The inputs of a call: tensors and batch objects, alone or inside lists, tuples and dicts, beside constants."""

import copy
from collections import UserDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


def is_data(value: Any) -> bool:
    """Whether it is a tensor, or an object that has a tensor's `clone` and `copy_`."""
    return hasattr(value, "copy_") and hasattr(value, "clone")


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change` applied to all that is no container. A container in which nothing changes is not copied."""
    if is_data(value):
        return change(value)
    if _is_sequence(value):
        items = [mapped(change, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if _is_mapping(value):
        before = list(value.values())
        if (items := mapped(change, before)) is before:
            return value
        changed = copy.copy(value)
        changed.update(zip(value, items, strict=True))
        return changed
    return change(value)


def moved(value: Any, device: torch.device) -> Any:
    """`value` with its tensors on `device`."""

    def move(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item if item.device == device else item.to(device, non_blocking=device.type == "cuda")
        return item.to(device) if is_data(item) and hasattr(item, "to") else item

    return mapped(move, value)


def outline(value: Any, data: list[Any]) -> Hashable:
    """All of `value` that a CUDA graph bakes in, as far as that can be seen. Its data is appended to `data`."""
    if is_data(value):
        data.append(value)
        sizes: tuple[object, ...] = (value.shape, value.dtype) if isinstance(value, Tensor) else (type(value),)
        return sizes
    if _is_sequence(value):
        return type(value), *(outline(item, data) for item in value)
    if _is_mapping(value):
        return type(value), *((name, outline(item, data)) for name, item in value.items())
    if not isinstance(value, Hashable):
        raise TypeError(
            "a graph's inputs must be tensors or hashable constants, alone or in lists, tuples and dicts; "
            f"got {type(value).__name__}"
        )
    return type(value), value


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make"))


def _is_mapping(value: Any) -> bool:
    """A tokenizer's output is a UserDict."""
    return type(value) is dict or isinstance(value, UserDict)
