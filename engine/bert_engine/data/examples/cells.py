"""The columns of a table, and its cells as texts and as lists."""

import ast
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from bert_engine.data.config import ReadingConfig
from bert_engine.data.files import Part, Record, Table, open_table, text_columns
from bert_engine.data.files.decoding import whole_characters
from bert_engine.data.files.records import fold
from bert_engine.support.errors import UserError

_ITEM = re.compile(r"""("[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*')[\s,]*""")


class Column:
    """A key of `data`. While that has its default, the column is the first of the `usual` ones that a table has."""

    def __init__(self, data: ReadingConfig, key: str, *usual: str) -> None:
        self.key, given = f"data.{key}", getattr(data, key)
        self.is_given = given != ReadingConfig.model_fields[key].default
        self.names = usual if usual and not self.is_given else given if isinstance(given, tuple) else (given,)

    def found_in(self, table: Table) -> str | None:
        return next((name for name in self.names if table.sources_of(name)), None)


def open_columns(
    part: Part, data: ReadingConfig, *columns: Column, keep_blank: bool = False
) -> tuple[Table | None, dict[str, str]]:
    """The table, or None for plain text, and what to ask of its `records`."""
    table = open_table(part, {name: name for column in columns for name in column.names}, data.dialect, keep_blank)
    wanted = {column.key: (table and column.found_in(table)) or column.names[0] for column in columns}
    if table and not table.has_header:
        wanted |= _by_content(table, wanted)
    return table, wanted


def _by_content(table: Table, wanted: dict[str, str]) -> dict[str, str]:
    """Finds the columns that were given no number in a table without a header, where only one choice fits."""
    open_keys = [key for key, name in wanted.items() if not table.sources_of(name) and not name.isdecimal()]
    if not open_keys:
        return {}
    taken = {name for column in wanted.values() for name in table.sources_of(column)}
    free = [name for name in table.columns if name not in taken]
    texts = [name for name in text_columns(table) if name in free]
    text_keys = [key for key in open_keys if key != "data.label_column"]
    has_negatives = len(text_keys) == 2 and "data.label_column" not in wanted and len(texts) > 2
    found = dict(zip(text_keys, texts, strict=False)) if len(texts) == len(text_keys) or has_negatives else {}
    others = [name for name in free if name not in texts]
    return found | ({"data.label_column": others[0]} if "data.label_column" in open_keys and len(others) == 1 else {})


def require_table(table: Table | None, part: Part) -> Table:
    if table is None:
        raise UserError(
            f"{part.name} is plain text, and this task needs a table with named columns; "
            "if it is one without a header, set data.header=false. Otherwise give the file the suffix of its format: "
            ".csv, .tsv, .xlsx, .jsonl, .json, .parquet or .arrow"
        )
    return table


def refuse_unused(table: Table, columns: Iterable[str], refused: Mapping[str, str], known: Collection[str]) -> None:
    """Refuses any of `columns` that `refused` has advice for, unless it is `known` as used or as ignored."""
    unused = {fold(name): name for name in columns if fold(name) not in map(fold, known)}
    for name, advice in refused.items():
        if fold(name) in unused:
            raise UserError(
                f"{table.name}: the column {unused[fold(name)]!r:.60} would go unused; {advice}, or set "
                f"data.ignore_columns=[{name}]"
            )


def as_text(value: Any, record: Record, key: str) -> str:
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{record.place}: {key} must name a column of text; got {value!r:.60}. Name another")
    return "" if value is None or value != value else str(value)


def is_within_word(text: str, at: int) -> bool:
    return 0 < at < len(text) and text[at - 1 : at + 1].isalnum()


def as_list(value: Any, quoted: bool = False) -> list[Any] | None:
    """A list, or the text that JSON, Python or numpy writes for one into a CSV. With `quoted`, only one of texts."""
    if isinstance(value, list):
        return value
    text = value.strip() if isinstance(value, str) else ""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    inside, items, at = text[1:-1].strip(), [], 0
    while match := _ITEM.match(inside, at):
        items.append(match[1])
        at = match.end()
    if at < len(inside):
        return None if quoted else [item.strip() for item in inside.split("," if "," in inside else None)]
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        return [ast.literal_eval(item) if "\\" in item else item[1:-1] for item in items]
    except (SyntaxError, ValueError):
        return None
