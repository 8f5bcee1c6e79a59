"""What a config field may hold. A field names its rule in its annotation, and needs no other code."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

from bert_engine.support.errors import UserError

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS: dict[type, type] = {int: numbers.Integral, float: numbers.Real, bool: bool}


@dataclasses.dataclass(frozen=True)
class Number:
    kind: type  # int, float or bool
    needed: str
    holds: Callable[[Any], bool] = lambda _: True

    def checked(self, name: str, value: Any) -> Any:
        """As a plain Python value, where one of NumPy's came."""
        of_kind = isinstance(value, _KINDS[self.kind]) and isinstance(value, bool) == (self.kind is bool)
        require(name, value, of_kind and self.holds(value), self.needed)
        return self.kind(value)

    def from_text(self, text: str) -> Any:
        """What cannot be read is left to be refused."""
        if self.kind is bool:
            return _TRUTHS.get(text, text)
        with contextlib.suppress(ValueError):
            number = float(text)
            return int(number) if self.kind is int and number.is_integer() else number
        return text


@dataclasses.dataclass(frozen=True)
class Choice:
    names: Callable[[], Collection[str]]  # asked late, since some come from the extension

    def checked(self, name: str, value: Any) -> str:
        """As a plain str, where an enum came."""
        names = list(self.names())
        require(name, value, value in names, f"one of {', '.join(names)}")
        return names[names.index(value)]

    def from_text(self, text: str) -> str:
        return text


def require(name: str, value: object, holds: bool, needed: str) -> None:
    if not holds:
        raise UserError(f"{name} must be {needed}; got {value!r}")


FLAG = Number(bool, "True or False")
SIZE = Number(int, "a positive integer", lambda value: 0 < value < 2**31)
REACH = Number(int, "a positive integer below 2^24", lambda value: 0 < value < 2**24)
DISTANCE = Number(int, "an integer, at least 0", lambda value: 0 <= value < 2**63)
POSITIVE = Number(float, "a finite number above 0", lambda value: 0 < value < math.inf)
RATIO = Number(float, "at least 0 and below 1", lambda value: 0 <= value < 1)
SCALE = Number(float, "a finite number, at least 0", lambda value: 0 <= value < math.inf)
