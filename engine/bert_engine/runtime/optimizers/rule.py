"""What an update rule is to the optimizer. Its arithmetic is in the file of its name under csrc/kernels/rules."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from bert_engine.native import extension
from bert_engine.runtime.slots import Slot


class Treatment(NamedTuple):
    """How one parameter is updated."""

    rule: str
    peak_rate: float
    weight_decay: float
    is_hidden: bool  # a matrix that is neither an embedding nor an output layer
    blocks: tuple[int, ...] = (1,)  # the proportions of the matrices that are stacked in its rows
    is_overwritten: bool = False  # by a run's backward, so that its gradient need not be cleared


class Rule(ABC):
    """Made for the parameters that take it, and anew whenever their memory may have moved."""

    keeps_variance: ClassVar[bool] = True
    needs_whole_matrices: ClassVar[bool] = False  # so a sharded optimizer cannot split a parameter

    def __init__(self, members: Sequence[tuple[Slot, Treatment]]) -> None:
        self._members = members

    def rows(self) -> Iterator[Any]:
        """Its part of the kernels' table."""
        for slot, treatment in self._members:
            assert slot.gradient is not None
            state = {kind: getattr(slot, kind) for kind in ("mean", "variance", "updates")}
            yield table_row(treatment, gradient=slot.own(slot.gradient), **slot.updated_weights(), **state)

    @abstractmethod
    def apply(self, kernels: Any) -> None:
        """Runs its passes, once the step is decided. It reads nothing on the host, so that a CUDA graph can hold it."""


def table_row(treatment: Treatment, **fields: Any) -> Any:
    native = extension()
    rule = getattr(native.Rule, treatment.rule)
    return native.OptimizedParameter(
        rule=rule,
        peak_rate=treatment.peak_rate,
        weight_decay=treatment.weight_decay,
        overwritten=treatment.is_overwritten,
        **fields,
    )
