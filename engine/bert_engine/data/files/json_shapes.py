"""Finds the records of a table that was saved as one JSON object."""

from collections.abc import Collection, Iterable
from typing import Any

from bert_engine.data.files.records import fold, name_some
from bert_engine.support.errors import UserError


def records_in(value: dict[str, Any], expected: Collection[str], name: str) -> Iterable[Any]:
    """Takes each `orient` of pandas' `to_json`, a list for each column, a wrapped list of records, and one record."""
    wanted, members = set(map(fold, expected)), list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return _zipped([*map(str, value["columns"])], value["data"], name)
    if wanted.isdisjoint(map(fold, value)):
        lists = [key for key, member in value.items() if are_objects(member)]
        if len(lists) > 1:
            raise UserError(
                f"{name} holds several lists of records ({name_some(lists)}); save each in a file of its own, as "
                f"`jq '.{lists[0]}'` does"
            )
        if lists:
            return value[lists[0]]
        if are_objects(members) and not all(key.isdecimal() for key in members[0]):
            return members
    if are_objects(members):
        rows = dict.fromkeys(row for member in members for row in member)
        return [{column: value[column].get(row) for column in value} for row in rows]
    is_sentence = not {"tokens", "words"}.isdisjoint(map(fold, value))  # Its lists have an item for each word.
    if members and all(isinstance(member, list) for member in members) and not is_sentence:
        if len(set(map(len, members))) > 1:
            raise UserError(f"{name}: its columns ({name_some(list(value))}) are not equally long")
        return _zipped(list(value), list(map(list, zip(*members, strict=True))), name)
    return [value]


def are_objects(items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, dict) for item in items)


def _zipped(columns: list[str], rows: list[Any], name: str) -> Iterable[dict[str, Any]]:
    for number, row in enumerate(rows, 1):
        if isinstance(row, list) and len(row) != len(columns):
            raise UserError(f"{name}, record {number}: it has {len(row)} values for {len(columns)} columns")
        yield dict(zip(columns, row, strict=True)) if isinstance(row, list) else row
