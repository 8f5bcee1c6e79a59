"""Tells what a column of labels holds. Where two readings fit it, the user is asked."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal

from bert_engine.data.examples.cells import as_list
from bert_engine.data.examples.labels import Tally, as_number, meaning, spell
from bert_engine.support.errors import Report, UserError
from bert_engine.tasks.classify.config import Kind

SEPARATORS = "|;,"
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")
_DECIMAL = re.compile(r"[0-9]+\.([0-9]+)")
_AMOUNT = re.compile(r"[-+]?[$€£¥]? ?[-+]?[0-9][0-9,.' ]*[%$€£¥]?")
_UNUSUAL_SEPARATORS = "#/+& "
_OTHER_LIST = re.compile(r"""\{(?!(["']).*?\1 ?:).*\}|\((["'].*)?\)""")
_MANY = 10  # different numbers, beyond which they may be amounts; and the rows of each, below which they may
_STRAY = 0.1  # Cells of another sort in fewer than this share of the rows are more likely faults than a kind.


def find_lists(cells: Collection[str], several: bool = False) -> dict[str, list[str]]:
    """Returns the items of the cells that are lists. Without quotes, `[not sure]` is a label.

    Such a cell is a list only where the rest of the column bears that out, or where it is known to have `several`.
    """
    found = {cell: items for cell in cells if (items := _items_of(cell)) is not None}
    bare = {cell: items for cell, items in found.items() if as_list(_in_brackets(cell), quoted=True) is None}
    plain = {meaning(cell) for cell in cells if cell and cell not in found}
    numeric = {cell for cell, items in bare.items() if all(as_number(item) is not None for item in items)}
    if several or (not plain and (len(bare) < len(found) or numeric or any("," in cell for cell in bare))):
        return found | {cell: [spell(cell[1:-1])] for cell in bare if "," not in cell and cell not in numeric}
    joined = {cell for cell, items in bare.items() if "," in cell and plain.issuperset(map(meaning, items))}
    return {cell: items for cell, items in found.items() if cell not in bare or cell in joined}


def _items_of(cell: str) -> list[str] | None:
    items = as_list(_in_brackets(cell))
    if items is not None and cell.startswith("{"):  # PostgreSQL quotes only the items that have a blank.
        items = [item.strip('"') for item in items]
    return None if items is None else list(map(spell, items))


def _in_brackets(cell: str) -> str:
    """Spells Python's sets and tuples, and PostgreSQL's arrays, as lists."""
    return "[]" if cell == "set()" else f"[{cell[1:-1]}]" if _OTHER_LIST.fullmatch(cell) else cell


def find_kind(cells: Tally, declared: Sequence[str], report: Report) -> Kind:
    """Takes cells that are no lists, and any names of `task.labels` or of a data set."""
    filled = {cell: sighting.count for cell, sighting in cells.items() if cell}
    numbers = {cell: number for cell in filled if (number := as_number(cell)) is not None}
    others = [cell for cell in filled if cell not in numbers]
    if others and all(map(_DECIMAL_COMMA.fullmatch, others)) and not declared:
        raise UserError(
            f"{cells[others[0]].place}: {others[0]!r:.60} may be a number or several labels; write numbers with a "
            "decimal point, or set task.kind=multi"
        )
    if any(_joins_labels(cells, separator, declared, report) for separator in SEPARATORS):
        return "multi"
    if not declared:
        _ask_about_words(cells, others)
    if declared or 2 * sum(map(filled.__getitem__, numbers)) <= sum(filled.values()):
        return "single"
    fractions = [cell for cell, number in numbers.items() if number != int(number)]
    few = _STRAY * sum(filled.values())
    strays = {cell: "is no number" for cell in others if fractions or filled[cell] < max(few, 2)}
    if sum(map(filled.__getitem__, fractions)) < few:
        strays |= dict.fromkeys(fractions, "is no whole number")
    for cell, fault in strays.items():
        raise UserError(
            f"{cells[cell].place}: the label {cell!r:.60} {fault}, as most others are; mend the row, leave such rows "
            "out with data.skip_labels, or set task.kind=single for classes or task.kind=number"
        )
    if code := _find_code(fractions, sum(filled.values())):
        raise UserError(
            f"{cells[code].place}: the label {code!r:.60} is written like a code, though it could be a number; set "
            "task.kind=single for classes, or task.kind=number"
        )
    values = set(numbers.values())
    is_sparse = len(values) > _MANY and max(values) - min(values) > 2 * len(values)
    if not fractions and is_sparse and sum(filled.values()) < _MANY * len(values):
        raise UserError(
            f"{cells[next(iter(numbers))].place}: the labels are {len(values):,} different whole numbers, with few "
            "rows each; set task.kind=single for classes, or task.kind=number"
        )
    for cell in others:
        report(f"{cells[cell].place}: the label {cell!r:.60} is read as a class, beside those that are numbers")
    return "number" if fractions else "single"


def refuse_minus_one(cells: Tally) -> None:
    """Beside the ids 0, 1 and 2, it is how data sets are saved that have no label for a row."""
    numbers = {number: cell for cell in cells if (number := as_number(cell)) is not None}
    ids = numbers.keys() - {-1, 0}
    if -1 in numbers and len(ids) > 1 and ids == set(range(1, len(ids) + 1)):
        listed = ",".join(numbers[number] for number in sorted(numbers)) if len(cells) == len(numbers) <= 20 else "..."
        raise UserError(
            f"{cells[numbers[Decimal(-1)]].place}: the label -1 often means that a row has none; leave such rows out "
            f"with data.skip_labels=[-1], or make it a class with task.labels=[{listed}]"
        )


def _ask_about_words(cells: Tally, words: Sequence[str]) -> None:
    """Asks about cells that would be classes, but look like amounts, or like labels that an unusual sign joins."""
    amounts = [cell for cell in words if _AMOUNT.fullmatch(cell)]
    if len(amounts) > max(_MANY, len(cells) / 2):
        raise UserError(
            f"{cells[amounts[0]].place}: the label {amounts[0]!r:.60} looks like an amount, as most do; write plain "
            "numbers such as 1200.5, or set task.kind=single for classes"
        )
    alone = set(map(meaning, cells))
    for sign in _UNUSUAL_SEPARATORS:
        joined = [
            cell for cell in words if sign in cell and alone.issuperset(meaning(spell(one)) for one in cell.split(sign))
        ]
        if joined[sign != "#" :]:  # doccano joins labels by #, so one such cell is evidence enough.
            raise UserError(
                f"{cells[joined[0]].place}: {joined[0]!r:.60} may be one label or several; set task.kind=single, or "
                f"""'task.separator="{sign}"'"""
            )


def _find_code(fractions: Sequence[str], rows: int) -> str | None:
    """Returns a cell such as 1.10 beside 1.2. Numbers have equally many decimals, or no 0 at their end."""
    decimals = {cell: match[1] for cell in fractions if (match := _DECIMAL.fullmatch(cell))}
    if 2 * len(fractions) > max(rows, 20) or len(set(map(len, decimals.values()))) < 2:
        return None
    return next((cell for cell, digits in decimals.items() if digits.endswith("0")), None)


def _joins_labels(cells: Tally, separator: str, declared: Sequence[str], report: Report) -> bool:
    """Returns whether cells such as a|b hold several labels. Those of a tree, such as sport|golf, are one each."""
    alone = set(map(meaning, declared or cells))
    joined = {
        cell: [meaning(spell(part)) for part in cell.split(separator)]
        for cell in cells
        if separator in cell and not (declared and meaning(cell) in alone)
    }
    if sure := next((cell for cell, parts in joined.items() if alone.issuperset(parts)), None):
        report(f"{cells[sure].place}: {sure!r:.60} is read as several labels; task.kind=single keeps it whole")
        return True
    parents: dict[object, object] = {}
    for cell, parts in joined.items():
        pairs = zip([None, *parts], parts, strict=False)
        if alone.intersection(parts) or any(parents.setdefault(part, parent) != parent for parent, part in pairs):
            raise UserError(
                f"{cells[cell].place}: {cell!r:.60} may be one label or several; set task.kind=single or "
                "task.kind=multi"
            )
    if first := next(iter(joined), None):
        report(f"{cells[first].place}: {first!r:.60} is read as one label; task.kind=multi splits it")
    return False
