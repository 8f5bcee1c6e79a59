"""A swapped module is the same object with another class: a subclass of its own, under the same name.

So its parameters, children and hooks stay where they are, and whatever finds layers by class or by name still does.
"""

import functools
from typing import Any, ClassVar

from torch import nn


class Swapped(nn.Module):
    original: ClassVar[Any]
    added: ClassVar[tuple[str, ...]]  # the attributes that the swap gives an instance

    @classmethod
    def adopt(cls, module: nn.Module, **attributes: object) -> None:
        if not isinstance(module, cls):
            module.__class__ = _subclass(cls, type(module))  # type: ignore[arg-type]
        vars(module).update(attributes)

    @classmethod
    def disguise(cls, original: Any) -> dict[str, Any]:
        """More members for the subclass of `original`."""
        return {}

    def restore(self) -> None:
        for name in self.added:
            delattr(self, name)
        self.__class__ = self.original

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle cannot find the subclass by its name."""
        return _blank, type(self).__bases__, self.__getstate__()


@functools.cache
def _subclass(swapped: Any, original: Any) -> type:
    members = {"original": original, "__module__": swapped.__module__, **swapped.disguise(original)}
    return type(original.__name__, (swapped, original), members)


def _blank(swapped: type, original: type) -> object:
    return object.__new__(_subclass(swapped, original))


def class_before_swap(module: nn.Module) -> type:
    return module.original if isinstance(module, Swapped) else type(module)
