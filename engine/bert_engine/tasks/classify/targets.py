"""Reads a column of labels: which kind it is of, and what each distinct cell of it means."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_engine.data.examples.cells import as_list
from bert_engine.data.examples.examples import Ragged
from bert_engine.data.examples.labels import Labeller, Labels, Tally, as_number, meaning, named, spell
from bert_engine.support.errors import Report, UserError
from bert_engine.tasks.classify.config import ClassifyConfig, Kind

_SEPARATORS = "|;,"
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_STRAY = 0.1  # Cells of another sort in fewer than this share of the rows are more likely faults than a kind.
_LARGEST = float(np.finfo(np.float32).max)


def spell_cell(value: Any, class_names: Sequence[str] | None, place: str) -> str:
    """A list is spelled as in JSON, so that those of every format are read alike."""
    if isinstance(value, list):
        return json.dumps([named(item, class_names, place) for item in value])
    return named(value, class_names, place)


def is_total(text: str, cell: str) -> bool:
    """As a spreadsheet puts under a column of numbers."""
    return bool(_TOTAL.fullmatch(text.strip())) and as_number(cell) is not None


def find_kind(cells: Tally, task: ClassifyConfig, report: Report) -> Kind:
    if task.kind != "auto":
        return task.kind
    if task.separator or any(map(_is_list, cells)):
        return "multi"
    filled = {cell: sighting.count for cell, sighting in cells.items() if cell}
    numbers = {cell: number for cell in filled if (number := as_number(cell)) is not None}
    others = [cell for cell in filled if cell not in numbers]
    if others and all(map(_DECIMAL_COMMA.fullmatch, others)) and not task.labels:
        raise UserError(
            f"{cells[others[0]].place}: {others[0]!r} may be a number or several labels; write numbers with a decimal "
            "point, or set task.kind to multi"
        )
    for separator in _SEPARATORS:
        if joined := _joined_labels(filled, separator, task.labels or ()):
            report(f"{cells[joined].place}: {joined!r:.60} is read as several labels; task.kind=single keeps it whole")
            return "multi"
    if task.labels or 2 * sum(map(filled.__getitem__, numbers)) <= sum(filled.values()):
        return "single"
    fractions = [cell for cell, number in numbers.items() if number != int(number)]
    few = _STRAY * sum(filled.values())
    strays = {cell: "is no number" for cell in others if fractions or filled[cell] < max(few, 2)}
    if sum(map(filled.__getitem__, fractions)) < few:
        strays |= dict.fromkeys(fractions, "is no whole number")
    if strays:
        cell, fault = next(iter(strays.items()))
        raise UserError(
            f"{cells[cell].place}: the label {cell!r:.60} {fault}, as most others are; mend or remove the row, or set "
            "task.kind to single (for classes) or number"
        )
    for cell in others:
        report(f"{cells[cell].place}: the label {cell!r:.60} is read as a class, beside those that are numbers")
    return "number" if fractions else "single"


def _is_list(cell: str) -> bool:
    """Not a class such as [removed]."""
    items = as_list(cell)
    return items is not None and (len(items) != 1 or cell[1] in "\"'" or as_number(spell(items[0])) is not None)


def _joined_labels(cells: dict[str, int], separator: str, declared: Sequence[str]) -> str | None:
    """A cell whose parts all are labels of their own elsewhere, unlike those of sport|golf."""
    alone = set(map(meaning, declared or cells))
    joined = (cell for cell in cells if separator in cell and not (declared and meaning(cell) in alone))
    return next(
        (cell for cell in joined if alone.issuperset(meaning(spell(one)) for one in cell.split(separator))), None
    )


def read_numbers(cells: Tally) -> Ragged:
    """A row for each distinct cell, as from the two that follow."""
    numbers = []
    for cell, sighting in cells.items():
        number = as_number(cell)
        if number is None or abs(number) > _LARGEST:
            got = f"{cell!r:.60}" if cell else "nothing"
            raise UserError(
                f"{sighting.place}: the label must be a number such as 3.5; got {got}. Mend or remove the row"
            )
        numbers.append(float(number))
    return Ragged.cut(np.array(numbers, np.float32))


def split_single(cells: Tally) -> list[list[str]]:
    if "" in cells:
        raise UserError(f"{cells[''].place}: the label is empty; fill it in, or remove the row")
    return [[cell] for cell in cells]


def split_multi(cells: Tally, separator: str | None, known: Labels | None) -> list[list[str]]:
    """An empty cell has no label. One that is `known` as a whole is not split."""
    lists = {cell: as_list(cell) for cell in cells if _is_list(cell)}
    whole = {cell for cell in cells if known and known.find(cell) is not None}
    texts = [cell for cell in cells if cell not in lists and cell not in whole]
    separator = separator or next((sign for sign in _SEPARATORS if any(sign in cell for cell in texts)), "|")
    split = [
        lists[cell] or [] if cell in lists else [cell] if cell in whole else cell.split(separator) for cell in cells
    ]
    rows = [[name for name in map(spell, names) if name] for names in split]
    if len({len(row) for row in rows}) == 1 and len(rows[0]) > 1 and all(meaning(n) in (0, 1) for r in rows for n in r):
        return [[str(index) for index, name in enumerate(row) if as_number(name)] for row in rows]  # One flag a label.
    return rows


def tally_labels(cells: Tally, rows: list[list[str]]) -> tuple[Tally, Ragged]:
    """The labels within the cells, and the codes of each cell's."""
    labels = Tally()
    pairs = zip(cells.values(), rows, strict=True)
    return labels, Ragged.of([[labels.code(name, cell.place, cell.count) for name in row] for cell, row in pairs])


def label_ids(labels: Tally, codes: Ragged, labeller: Labeller) -> Ragged:
    places = (sighting.place for sighting in labels.values())
    ids = list(map(labeller.labels.id_of, labeller.names(labels), places))
    return Ragged.of([sorted({ids[code] for code in codes[cell]}) for cell in range(len(codes))])
