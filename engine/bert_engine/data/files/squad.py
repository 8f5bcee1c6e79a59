"""SQuAD's nested JSON, as a table with a record for each question."""

from collections.abc import Iterator
from typing import Any

from bert_engine.data.files.json_tables import JsonDocument, JsonLines
from bert_engine.data.files.records import Table
from bert_engine.support.errors import UserError

_LEVELS = ("paragraphs", "qas")


class SquadTable(JsonDocument):
    """A record has the keys of a question, and those of its paragraph and article, such as `context` and `title`."""

    format, unit = "SQuAD", "question"

    def __init__(self, nested: JsonLines) -> None:
        self.name, self._nested = nested.name, nested

    def _items(self) -> Iterator[Any]:
        return (question for _, record in self._nested._objects({}) for question in self._questions(record))

    def _questions(self, record: dict[str, Any]) -> Iterator[dict[str, Any]]:
        level = next((name for name in _LEVELS if name in record), None)
        if level is None:
            yield record
            return
        items, shared = record[level], {key: value for key, value in record.items() if key != level}
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise UserError(f"{self.name}: {level!r} must be a list of objects, as in SQuAD; got {items!r:.60}")
        for item in items:
            yield from self._questions(shared | item)


def by_question(table: Table) -> Table:
    """Returns `table` itself, unless its records are articles or paragraphs."""
    if isinstance(table, JsonLines) and not set(_LEVELS).isdisjoint(table.columns):
        return SquadTable(table)
    return table
