"""The inputs of a call: tensors and batch objects, alone or inside containers, beside constants."""

import copy
import operator
from collections import UserDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from bert_engine.support.torch_private import pytree


def is_data(value: Any) -> bool:
    """Returns whether it is a tensor, or an object that has a tensor's `clone` and `copy_`."""
    return hasattr(value, "copy_") and hasattr(value, "clone")


def map_data(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to the data in `value`. A container in which nothing changes is not copied."""
    if is_data(value):
        return change(value)
    if isinstance(value, UserDict):  # A tokenizer's output is one, and pytree does not look into it.
        changed = copy.copy(value)
        changed.data = map_data(change, value.data)
        return value if changed.data is value.data else changed
    if pytree.tree_is_leaf(value):
        return value
    before, structure = pytree.tree_flatten(value, is_leaf=lambda item: item is not value)
    after = [map_data(change, item) for item in before]
    return value if all(map(operator.is_, before, after)) else pytree.tree_unflatten(after, structure)


def cloned(value: Any) -> Any:
    return map_data(lambda item: item.clone(), value)


def moved(value: Any, device: torch.device) -> Any:
    """Returns `value` with its data on `device`."""

    def move(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item if item.device == device else item.to(device, non_blocking=device.type == "cuda")
        return item.to(device) if hasattr(item, "to") else item

    return map_data(move, value)


def signature(value: Any, data: list[Any]) -> Hashable:
    """Returns all of `value` that a CUDA graph bakes in, as far as that can be seen, and appends its data to `data`."""
    leaves, structure = pytree.tree_flatten(value, is_leaf=is_data)
    return repr(structure), *(_signature_of_leaf(leaf, data) for leaf in leaves)


def _signature_of_leaf(leaf: Any, data: list[Any]) -> Hashable:
    if is_data(leaf):
        data.append(leaf)
        return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else type(leaf).__qualname__
    if isinstance(leaf, UserDict):
        return type(leaf), signature(leaf.data, data)
    if not isinstance(leaf, Hashable):
        raise TypeError(
            "a graph's inputs must be tensors or hashable constants, alone or in lists, tuples and dicts; "
            f"got {type(leaf).__name__}"
        )
    return type(leaf), leaf
