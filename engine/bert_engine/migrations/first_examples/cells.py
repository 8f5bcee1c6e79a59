"""Columns, lists and labels as release 2 read them."""

import ast
import json
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from bert_engine.data.examples.labels import as_number, spell
from bert_engine.data.files import Part, Table, open_table

_ITEM = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_DEFAULTS = {"text_column": "text", "pair_column": None, "label_column": "label"}


def open_columns(part: Part, data: Any, **usual: Sequence[str]) -> tuple[Table | None, dict[str, str]]:
    """While a key has its default, its column is the first of the usual ones that the table has."""
    names = {key: some if getattr(data, key) == _DEFAULTS[key] else [getattr(data, key)] for key, some in usual.items()}
    table = open_table(part, {name: name for some in names.values() for name in some}, data.dialect, sniff=False)
    present = {name.strip().casefold() for name in table.columns} if table else set()
    return table, {
        f"data.{key}": next((name for name in some if name.strip().casefold() in present), some[0])
        for key, some in names.items()
    }


def as_text(value: Any) -> str:
    return "" if value is None or value != value else str(value).encode(errors="replace").decode()


def as_list(value: Any, quoted: bool = False) -> list[Any] | None:
    if isinstance(value, list):
        return value
    text = value.strip() if isinstance(value, str) else ""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    inside = text[1:-1]
    if _ITEM.sub("", inside).replace(",", "").strip():
        return None if quoted else [item.strip() for item in inside.split("," if "," in inside else None)]
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        return [ast.literal_eval(item) for item in _ITEM.findall(inside)]
    except (SyntaxError, ValueError):
        return None


def named(value: Any, class_names: Sequence[str] | None) -> str:
    return class_names[value] if class_names and isinstance(value, int) else spell(value)


def meaning(name: str) -> Hashable:
    """1.1 and 1.10 were one label."""
    number = as_number(name)
    return name.casefold() if number is None else number


def label_ids(names: Collection[str], labels: Sequence[str], declared: Sequence[str] | None) -> dict[str, int]:
    """Returns the id of each of `names` that has one. Whole numbers were places in `task.labels`."""
    numbers = {name: int(number) for name in names if (number := as_number(name)) is not None and number == int(number)}
    meant = {name: name for name in names}
    if declared and len(numbers) == len(meant) and any(as_number(name) is None for name in declared):
        meant = {name: declared[number] for name, number in numbers.items()}
    exact = {label: index for index, label in enumerate(labels)}
    alike = {meaning(spell(label)): index for label, index in reversed(exact.items())}
    found = {name: exact.get(label, alike.get(meaning(label))) for name, label in meant.items()}
    return {name: index for name, index in found.items() if index is not None}
