"""Opens a part of a source as a table, in the format that its name or its start shows."""

import re

from bert_engine.data.files.arrow_tables import ARROW, PARQUET, ArrowTable
from bert_engine.data.files.csv_tables import CsvTable
from bert_engine.data.files.json_tables import JsonArray, JsonLines
from bert_engine.data.files.parts import InMemory, Part
from bert_engine.data.files.quoting import CsvRule
from bert_engine.data.files.records import Table, Wanted

BINARY_SUFFIXES = {".parquet": PARQUET, ".pq": PARQUET, ".arrow": ARROW, ".feather": ARROW}
JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}
TABLE_SUFFIXES = {*BINARY_SUFFIXES, *JSON_LINES_SUFFIXES, ".json", ".csv", ".tsv"}

_JSON_OBJECTS = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEAD_CHARS = 1 << 16


def open_table(part: Part, expected: Wanted, quoting: CsvRule = "auto", keep_blank: bool = False) -> Table | None:
    """None for plain text. The `expected` columns need not exist: they show which line of a CSV is its header.

    Spreadsheets leave rows of empty cells, which are no records unless `keep_blank`.
    """
    if isinstance(part, InMemory) or part.suffix in BINARY_SUFFIXES:
        return ArrowTable(part, BINARY_SUFFIXES[part.suffix])
    if part.suffix in (".csv", ".tsv"):
        return CsvTable(part, expected.values(), quoting, keep_blank)
    with part.text() as text:
        head = text.read(_HEAD_CHARS).lstrip()
    if part.suffix in TABLE_SUFFIXES or _JSON_OBJECTS.match(head):  # WikiExtractor's --json output has no suffix.
        return JsonArray(part) if head.startswith("[") else JsonLines(part)
    return None
