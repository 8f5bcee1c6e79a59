"""Gives each distinct cell of a column of labels its meaning."""

from collections.abc import Sequence

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.labels import Labeller, Labels, Tally, as_number, check_label, meaning, spell
from bert_engine.data.examples.reading import Reader
from bert_engine.support.errors import UserError
from bert_engine.tasks.classify import kinds
from bert_engine.tasks.classify.config import ClassifyConfig, Kind
from bert_engine.tasks.classify.spread import check_spread
from bert_engine.tasks.classify.vectors import as_mapping, find_vectors

_NO_LABEL = "-"
_LARGEST = float(np.finfo(np.float32).max)
_OR_SKIP = "or leave such rows out with data.skip_labels"


class LabelColumn:
    """Holds the cells of the rows that are used. `known` are the labels that are settled already, if any are."""

    def __init__(self, cells: Tally, config: ClassifyConfig, known: Labels, kind: Kind | None, reader: Reader) -> None:
        self._config, self._known, self._reader, self._codes = config, known, reader, len(cells)
        self._cells = cells = self._without_skipped(cells)
        # A dash stands for no label, unless it is one of the two signs or the name of a class.
        self._has_dash = _NO_LABEL in cells and "+" not in cells and known.find(_NO_LABEL) is None
        others = Tally({cell: seen for cell, seen in cells.items() if cell != _NO_LABEL or not self._has_dash})
        self._lists = kinds.find_lists([cell for cell in others if known.find(cell) is None], kind == "multi")
        self._vectors = find_vectors(others, self._lists) if kind != "number" else None
        self.kind = kind or self._find_kind(others)
        if self._has_dash and (self.kind != "multi" or self._vectors):
            reader.leave_out(cells[_NO_LABEL].place, "'-' means no label", cells[_NO_LABEL].count)
            self._cells = others
        if self.kind == "single" and reader.trains and not known.names:
            kinds.refuse_minus_one(self._cells)
        self.labels = Tally()  # those within the cells
        self._rows = [] if self.kind == "number" else self._count_labels()

    @property
    def names(self) -> Sequence[str] | None:
        """The labels in their order, where the cells give them one."""
        return self._vectors.names if self._vectors else None

    @property
    def is_empty(self) -> bool:
        return not self._cells

    def give_targets(self, examples: Examples, labeller: Labeller) -> Examples:
        """Replaces each example's code by `targets`, and by `soft` ones too, and drops the rows that are left out."""
        row_of = np.full(self._codes, -1)
        row_of[[seen.code for seen in self._cells.values()]] = np.arange(len(self._cells))
        rows = row_of[examples["targets"].values]
        used = examples if (rows >= 0).all() else examples.take(np.flatnonzero(rows >= 0))
        of_cells = self._numbers() if self.kind == "number" else self._classes(labeller)
        return Examples(used, **of_cells.take(rows[rows >= 0]))

    def _without_skipped(self, cells: Tally) -> Tally:
        data, kept = self._reader.data, Tally()
        skipped, found = {meaning(spell(name)): name for name in data.skip_labels}, set()
        for cell, seen in cells.items():
            items = ((as_mapping(cell) or {}).values() or [cell]) if skipped else ()
            if names := [skipped[meaning(item)] for item in items if meaning(item) in skipped]:
                self._reader.leave_out(seen.place, f"data.skip_labels has {names[0]!r:.60}", seen.count)
                found.update(names)
            else:
                kept[cell] = seen
        for name in (name for name in data.skip_labels if name not in found and self._reader.trains):
            line = f"data.skip_labels has {name!r:.60}, which is the label of no row of data.train"
            if not getattr(data, "valid_sources", None):
                raise UserError(f"{line}; take it out")
            self._reader.report(line)
        return kept

    def _find_kind(self, cells: Tally) -> Kind:
        if self._vectors:
            is_single = self._vectors.sum_to_one.all()
            if is_single and not self._vectors.are_soft:
                self._reader.report("Every row has exactly one flag; task.kind=single trains them as one class each")
            return "single" if is_single and self._vectors.are_soft else "multi"
        if self._config.separator or self._lists:
            return "multi"
        return kinds.find_kind(cells, self._known.names, self._reader.report)

    def _count_labels(self) -> list[list[int]]:
        """Returns the codes of each cell's labels."""
        if self._vectors:
            places = [seen.place for seen in self._cells.values()]
            for name, values in zip(self._vectors.names, self._vectors.values.T, strict=True):
                self.labels.code(name, place := places[int((values > 0).argmax())], int(np.count_nonzero(values)))
                check_label(name, place, len(self.labels) - 1)
            return []
        rows = []
        for seen, names in zip(self._cells.values(), self._split(), strict=True):
            for name in names:
                if name not in self.labels:
                    check_label(name, seen.place, len(self.labels))
                self.labels.code(name, seen.place, seen.count)
            rows.append([self.labels[name].code for name in names])
        return rows

    def _split(self) -> list[list[str]]:
        cells, lists = self._cells, self._lists
        if self.kind == "single":
            if "" in cells:
                raise UserError(f"{cells[''].place}: the label is empty; fill it in, {_OR_SKIP}=['']")
            if len(lists) == len(cells) and all(len(items) == 1 for items in lists.values()):
                return list(lists.values())
            for cell in (cell for cell in lists if cell[1] in "\"'"):
                raise UserError(
                    f"{cells[cell].place}: {cell:.60} is a list, where one label is expected; check task.kind"
                )
            return [[cell] for cell in cells]
        whole = {cell: [cell] for cell in cells if self._known.find(cell) is not None}
        whole |= {_NO_LABEL: []} if self._has_dash else {}
        texts = [cell for cell in cells if cell not in lists and cell not in whole]
        usual = next((sign for sign in kinds.SEPARATORS if any(sign in cell for cell in texts)), "|")
        split = whole | lists | {cell: cell.split(self._config.separator or usual) for cell in texts}
        return [[name for name in map(spell, split[cell]) if name] for cell in cells]

    def _numbers(self) -> Examples:
        numbers = []
        for cell, seen in self._cells.items():
            number = as_number(cell)
            if number is None or abs(number) > _LARGEST:
                got = f"{cell!r:.60}" if cell else "nothing"
                raise UserError(f"{seen.place}: the label must be a number such as 3.5; got {got}. Mend it, {_OR_SKIP}")
            numbers.append(float(number))
        targets = np.array(numbers, np.float32)
        if self._reader.trains and not self._config.teacher:
            check_spread(self._cells, targets)
        return Examples(targets=Ragged.cut(targets))

    def _classes(self, labeller: Labeller) -> Examples:
        labels = labeller.labels
        by_place = self._vectors and self._lists and len(self.labels) == len(labels)
        names = labeller.in_declared_order() if by_place else labeller.names(self.labels)
        found = zip(names, self.labels.values(), strict=True)
        ids = [labels.id_of(name, seen.place, _OR_SKIP) if seen.count else -1 for name, seen in found]
        if not self._vectors:
            return Examples(targets=Ragged.of([sorted({ids[code] for code in codes}) for codes in self._rows]))
        values, used = np.zeros((len(self._cells), len(labels)), np.float32), np.flatnonzero(np.array(ids) >= 0)
        values[:, np.array(ids)[used]] = self._vectors.values[:, used]
        if self.kind == "single":
            for row in np.flatnonzero(~self._vectors.sum_to_one)[:1]:
                raise UserError(
                    f"{list(self._cells.values())[row].place}: the values add up to {values[row].sum():.3g}, where "
                    "those of one label a row must add up to 1; mend the row, or check task.kind"
                )
            values /= values.sum(1, keepdims=True)
        return as_targets(values, self.kind, self._vectors.are_soft)


def as_targets(probabilities: np.ndarray, kind: Kind, soft: bool = True) -> Examples:
    """Returns the classes that each row of probabilities stands for, and with `soft` those rows too."""
    if kind == "single":
        targets = Ragged.cut(probabilities.argmax(1).astype(np.int32))
    else:
        targets = Ragged.cut((probabilities >= 0.5).nonzero()[1].astype(np.int32), (probabilities >= 0.5).sum(1))
    return Examples(targets=targets, **({"soft": Ragged.cut(probabilities)} if soft else {}))
