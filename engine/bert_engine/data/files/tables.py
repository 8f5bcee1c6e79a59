"""Opens a part of a source as a table, in the format that its name or its start shows."""

import json
import re
from collections.abc import Collection, Sequence

from bert_engine.data.files import fasttext
from bert_engine.data.files.arrow_tables import ARROW, PARQUET, ArrowTable
from bert_engine.data.files.csv_tables import CsvTable
from bert_engine.data.files.delimiters import DELIMITERS, fitting_delimiters, split_line, usual_width
from bert_engine.data.files.dialect import Dialect
from bert_engine.data.files.grids import HEAD_ROWS, GridTable, is_header
from bert_engine.data.files.json_tables import JsonDocument, JsonLines
from bert_engine.data.files.parts import File, InMemory, Part, Qrels
from bert_engine.data.files.records import JOIN, Table, Wanted
from bert_engine.data.files.workbooks import WORKBOOK_SUFFIXES, WorkbookTable
from bert_engine.support.errors import UserError

BINARY_SUFFIXES = {".parquet": PARQUET, ".pq": PARQUET, ".arrow": ARROW, ".feather": ARROW}
JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}
TABLE_SUFFIXES = {*BINARY_SUFFIXES, *JSON_LINES_SUFFIXES, ".json", ".csv", ".tsv"}
TAGGED_SUFFIXES = {".conll", ".conllu", ".bio", ".iob", ".iob2", ".annotated"}

_JSON_OBJECTS = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_TAG = re.compile(r"O|[BIESLUM]-\w+")
_HEAD_CHARS = 1 << 16
_LEAST_ROWS = 3  # Fewer may be even by chance.
_USUAL = Dialect()


def open_table(
    part: Part, expected: Wanted, dialect: Dialect = _USUAL, keep_blank: bool = False, sniff: bool = True
) -> Table | None:
    """Returns None for plain text. The `expected` columns need not exist: they show which row is the header.

    Spreadsheets leave rows of empty cells, which are no records unless `keep_blank`. Without `sniff`, a file such
    as a .txt is a table only if it is JSON, or if `dialect` says so.
    """
    if isinstance(part, Qrels):
        raise UserError(
            f"{part.name} belongs to a corpus with judgements, which is for scoring and training search models. For "
            f"its texts, name {part.corpus[0]} with 'data.text_column=[title,text]'"
        )
    names = [name for column in expected.values() for name in {column, *column.split(JOIN)}]
    if isinstance(part, InMemory) or part.suffix in BINARY_SUFFIXES:
        return ArrowTable(part, BINARY_SUFFIXES[part.suffix])
    if part.suffix in WORKBOOK_SUFFIXES:
        return WorkbookTable(part, names, dialect, keep_blank)
    if part.suffix in (".csv", ".tsv"):
        return CsvTable(part, names, dialect, keep_blank)
    with part.text() as text:
        head = text.read(_HEAD_CHARS).lstrip()
    if part.suffix in TABLE_SUFFIXES or _JSON_OBJECTS.match(head):  # WikiExtractor's --json output has no suffix.
        return JsonLines(part) if _is_json_lines(part, head) else JsonDocument(part, names, head.startswith("["))
    if not sniff and dialect.header and not dialect.delimiter:
        return None
    if _is_fasttext(head):
        return fasttext.FastTextTable(part)
    if part.suffix not in TAGGED_SUFFIXES and (dialect.delimiter or _is_delimited(head, names, dialect.header)):
        return CsvTable(part, names, dialect, keep_blank)
    return None


def check_dialect(parts: Sequence[Part], dialect: Dialect) -> None:
    """Refuses a key that would have no effect on any of `parts`."""
    has_workbook = any(part.suffix in WORKBOOK_SUFFIXES for part in parts)
    if dialect.sheet and not has_workbook:
        raise UserError("data.sheet is for workbooks, and none is read; leave it out")
    for key, given in (("delimiter", dialect.delimiter), ("header", not dialect.header and not has_workbook)):
        tables = (open_table(part, {}, dialect) for part in parts if part.suffix not in WORKBOOK_SUFFIXES)
        if given and not any(isinstance(table, GridTable) for table in tables):
            raise UserError(f"data.{key} is for tables such as a CSV, and none is read; leave it out")


def _is_json_lines(file: File, head: str) -> bool:
    """JSON Lines is often called .json, and what `jq` has indented is sometimes called .jsonl."""
    if head.startswith(("[", "{\n")):
        return False
    if file.suffix != ".json":
        return True
    try:
        lines = (line for _, line in file.lines() if line.strip())
        json.loads(next(lines, "{}"), strict=False)
        return next(lines, None) is not None or not head
    except (ValueError, RecursionError):
        return False


def _is_fasttext(head: str) -> bool:
    lines = [line for line in head.split("\n")[:HEAD_ROWS] if line.strip()]
    return head.startswith("__label__") or 2 * sum(bool(fasttext.LABEL.search(line)) for line in lines) > len(lines)


def _is_delimited(head: str, expected: Collection[str], has_header: bool) -> bool:
    """Tells a table from prose by its even rows below a header, and from CoNLL by its lack of empty lines."""
    lines = [line + "\n" for line in head.rstrip().split("\n")[:HEAD_ROWS]]
    if not has_header:
        return bool(fitting_delimiters(lines))
    for delimiter in DELIMITERS:
        rows = [split_line(line, delimiter) for line in lines]
        above = next((n for n, row in enumerate(rows) if len(row) > 1 and is_header(rows, n, expected)), None)
        if above is not None and len(body := lines[above + 1 :]) >= (_LEAST_ROWS if above else 1):
            has_tags = any(_TAG.fullmatch(row[-1]) for row in rows if row)
            is_conll = has_tags and (not all(map(str.strip, body)) or bool(_TAG.fullmatch(rows[above][-1])))
            if delimiter in fitting_delimiters(body) and not is_conll:
                return True
    # Texts between tabs are a table whatever its header, which then gets a message.
    has_texts = all("\t" in line.strip() for line in lines) and 2 * sum(" " in line for line in lines) > len(lines)
    return has_texts and len(lines) >= _LEAST_ROWS and usual_width(lines, "\t")[0] == 1
