"""Labels as people write them: which spellings are one label, and which id each has."""

import copy
import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from bert_engine.data.files import Table, name_some
from bert_engine.support.errors import Report, UserError

MAX_CELL = 1_000_000  # characters of a cell with several labels
MAX_LABEL, MAX_CLASSES = 1000, 20_000  # characters of a name, and names

_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_LONE_SHOWN = 5
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))


def spell(value: Any) -> str:
    """A cell as a name, which is empty for a missing value."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return " ".join(unicodedata.normalize("NFC", str(value)).translate(_INVISIBLE).split())


def as_number(name: str) -> Decimal | None:
    if len(name) > MAX_LABEL:
        return None
    name = unicodedata.normalize("NFKC", name).replace("\N{MINUS SIGN}", "-")
    return Decimal(name) if _NUMBER.fullmatch(name) else None


def meaning(name: str) -> Hashable:
    """Equal for 1, 1.0 and 01, and for Spam and spam. Codes such as 1.1 and 1.10 stay apart."""
    number = as_number(name)
    return name.casefold() if number is None or number != number.to_integral_value() else number


def check_label(name: str, place: str, others: int) -> None:
    """Refuses a new label that is past a limit, given how many others there are."""
    if len(name) > MAX_LABEL:
        fault = f"the label {name[:40]!r}... has {len(name):,} characters, and {MAX_LABEL:,} is the limit"
    elif others >= MAX_CLASSES:
        fault = f"there are more than {MAX_CLASSES:,} different labels by here, which is the limit"
    else:
        return
    raise UserError(f"{place}: {fault}; check that data.label_column names the column of labels")


def _plain(name: str) -> str:
    """1 for the 1.0 or 1E+00 that a program has made of it. 007 stays."""
    number = as_number(name)
    return str(int(number)) if number is not None and number == int(number) and re.search(r"\.|[eE]\+", name) else name


@dataclass
class Sighting:
    code: int  # in the order of first sight
    place: str  # the first
    count: int = 0


class Tally(dict[str, Sighting]):
    """The distinct spellings in some data. Examples hold their codes until all are known and can be given ids."""

    def code(self, name: str, place: str, count: int = 1) -> int:
        sighting = self.get(name) or self.setdefault(name, Sighting(len(self), place))
        sighting.count += count
        return sighting.code

    def names(self, report: Report) -> list[str]:
        """One for each meaning, in its most common spelling: numbers by size, and then words."""
        groups: dict[Hashable, list[str]] = {}
        for name in sorted(self, key=lambda name: (-self[name].count, name)):
            groups.setdefault(meaning(name), []).append(name)
        for usual, *others in groups.values():
            for other in others:
                report(f"{self[other].place}: the label {other!r} is read as {usual!r}")
        lone = [name for name, *others in groups.values() if not others and self[name].count == 1]
        for name in lone[:_LONE_SHOWN]:
            report(f"{self[name].place}: no other row has the label {name!r:.60}")
        if len(lone) > _LONE_SHOWN:
            report(f"{len(lone) - _LONE_SHOWN:,} more labels have one row each")
        names = [_plain(spellings[0]) for spellings in groups.values()]
        return sorted(names, key=lambda name: ((number := as_number(name)) is None, number or 0, name.casefold()))


class Labels:
    """Names by id. `origin` says whose they are, in a message."""

    def __init__(self, names: Iterable[str], origin: str) -> None:
        self.names, self.origin = tuple(names), origin
        self._by_name = {name: index for index, name in enumerate(self.names)}
        self._by_meaning = {meaning(spell(name)): index for name, index in reversed(self._by_name.items())}

    def __len__(self) -> int:
        return len(self.names)

    @property
    def are_unnamed(self) -> bool:
        """As transformers leaves them."""
        return bool(self.names) and self.names == tuple(f"LABEL_{index}" for index in range(len(self)))

    def find(self, name: str) -> int | None:
        return self._by_name.get(name, self._by_meaning.get(meaning(name)))

    def id_of(self, name: str, place: str, advice: str = "") -> int:
        index = self.find(name)
        if index is None:
            close = difflib.get_close_matches(name, self.names, n=1)
            raise UserError(
                f"{place}: the label {name!r:.60} is not among those of {self.origin} ({name_some(self.names)}); "
                f"mend or remove the row{f' (is it {close[0]}?)' if close else ''}{advice and ', '}{advice}"
            )
        return index

    def numbered_by(self, names: Collection[str]) -> list[str] | None:
        """The label that each of `names` is the id of, if all are whole numbers and no label is a number."""
        numbers = [number for number in map(as_number, names) if number is not None and number == int(number)]
        if len(numbers) < len(names) or any(as_number(name) is not None for name in self.names):
            return None
        return [self.names[int(number)] if 0 <= number < len(self) else str(number) for number in numbers]

    def in_order_of(self, theirs: "Labels") -> "Labels | None":
        """These labels with the ids that another head gives them, if it has the same ones."""
        for names in (theirs.names, *[list(map(str, range(len(theirs))))] * theirs.are_unnamed):
            found = [index for name in names if (index := self.find(spell(name))) is not None]
            if len(names) == len(self) == len(set(found)):
                return Labels([self.names[index] for index in found], self.origin)
        return None


class Labeller:
    """Settles a model's labels, and reads those of a file as the model's. `declared` is `task.labels`."""

    def __init__(self, declared: Sequence[str] | None, head: Labels, trains: bool, report: Report) -> None:
        self.labels, self._head, self._report = head, head, report
        self._declared = Labels(declared, "task.labels") if declared else None
        self._trains, self.keeps_head = trains, False
        if self._declared and len(self._declared) == len(head) and not self._declared.in_order_of(head):
            self.labels = self._declared  # Other names for a trained model's labels.

    def idle_keys(self) -> dict[str, str]:
        """A trained model takes other names for all its labels, or some of its own for the ids in a file."""
        if self._trains or not self._declared or None not in map(self.labels.find, map(spell, self._declared.names)):
            return {}
        return {"task.labels": f"unless it has a name for each of the {len(self.labels):,} classes of the model"}

    def learned(
        self, tally: Tally, class_names: Sequence[str] | None, order: Callable[[str], Any] | None = None
    ) -> "Labeller":
        """Returns one whose labels are those of the training data."""
        if self._declared or class_names:
            labels = self._declared or Labels(class_names or (), "data.train")
        else:
            names = tally.names(self._report)
            labels = Labels(sorted(names, key=order) if order else names, "data.train")
        same, learned = labels.in_order_of(self._head), copy.copy(self)
        learned.labels, learned.keeps_head = same or labels, same is not None
        return learned

    def names(self, tally: Tally) -> list[str]:
        """By code. Whole numbers are ids where the order is known: that of `task.labels` or of a trained model."""
        known = self._declared or (None if self._trains else self.labels)
        names = known.numbered_by(tally) if known and tally else None
        if names and known is self.labels and not self._declared and not known.are_unnamed:
            self._report(f"The labels are read as ids of {known.origin}, from 0: {name_some(known.names)}")
        return names or list(tally)

    def in_declared_order(self) -> Sequence[str]:
        """Returns the labels in the order of values that go by their place: that of `task.labels`, or of their ids."""
        declared = self._declared.names if self._declared else ()
        return declared if len(declared) == len(self.labels) else self.labels.names

    def class_names(self, table: Table, column: str) -> Sequence[str] | None:
        """A model that has no names for its labels takes a data set's integers as they are."""
        return None if self.labels.are_unnamed and not self._trains else table.class_names(column)


def named(value: Any, class_names: Sequence[str] | None, place: str) -> str:
    """A cell's spelling, or its class's where a data set has names for its integers."""
    if isinstance(value, list | tuple | dict | bytes):
        raise UserError(f"{place}: a label must be a name or a number; got {value!r:.60}. Mend the row")
    if isinstance(value, str) and len(value) > MAX_CELL:
        check_label(value, place, 0)
    if class_names is None or not isinstance(value, int):
        return spell(value)
    if not 0 <= value < len(class_names):
        raise UserError(
            f"{place}: the label {value} is none of the data set's {len(class_names)} classes; "
            "remove the rows that have no label, or use a split that has labels"
        )
    return class_names[value]
