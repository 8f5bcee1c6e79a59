"""Reads CoNLL files: a word a line with its tag last, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from bert_engine.data.config import Quoting
from bert_engine.data.files import File
from bert_engine.support.errors import UserError
from bert_engine.tasks.tag.entities import parse_tag

_BLANKS = re.compile(r"[ \t]+")  # Other white space, such as a no-break space, can be a word.
_COMMENT = re.compile(r"#[ \t]+[^ \t=]+([ \t]\w+)?[ \t]*=")  # Such as: # sent_id = 7
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_LINES_TO_TELL = 200


class Word(NamedTuple):
    line: int
    text: str
    tag: str | None


def read_conll(file: File, quoting: Quoting = "auto") -> Iterator[list[Word]]:
    lines: list[tuple[int, str]] = []
    quoted = _is_quoted(file) if quoting == "auto" else quoting == "double"
    for number, written in file.lines():
        line = "\t".join(map(_unquoted, written.split("\t"))) if quoted else written
        if line.strip() and not line.lstrip().startswith("-DOCSTART-"):
            if lines or not _is_comment(line):
                lines.append((number, line))
        elif lines:
            yield _words(lines, file.name)
            lines = []
    if lines:
        yield _words(lines, file.name)


def looks_like_conll(file: File) -> bool:
    """Whether most of its first lines end in a tag, as no prose does."""
    rows = [line.split() for _, line in islice(file.lines(), _LINES_TO_TELL) if line.strip()]
    return 2 * sum(len(row) > 1 and _is_tag(row[-1]) for row in rows) > len(rows)


def _is_quoted(file: File) -> bool:
    """Whether each of its quotes is one that a spreadsheet adds: to a cell with a quote or a comma, or to all cells."""
    for cells in (line.split("\t") for _, line in file.lines() if '"' in line):
        found = [_QUOTED.fullmatch(cell) for cell in cells if '"' in cell]
        if not all(match and (len(found) == len(cells) or re.search('[",;]', match[1])) for match in found):
            return False
    return True


def _unquoted(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _is_tag(field: str) -> bool:
    """Not "I" alone, which is more often a word."""
    return parse_tag(field) is not None and (len(field) > 1 or field == "O")


def _is_comment(line: str) -> bool:
    """Above a sentence. "#" and "#tag" are words too."""
    fields = line.split()
    return bool(_COMMENT.match(line)) or (fields[0] == "#" and len(fields) > 2 and not _is_tag(fields[-1]))


def _fields(line: str) -> list[str]:
    fields = _BLANKS.split(line.strip(" \t"))
    # A word that is itself a blank has left only its tag.
    return ["", *fields] if len(fields) == 1 and line[0] in " \t" and _is_tag(fields[0]) else fields


def _words(lines: list[tuple[int, str]], name: str) -> list[Word]:
    """A line that lacks a column would otherwise give the one before for its tag."""
    rows = [_fields(line) for _, line in lines]
    if len(set(map(len, rows))) > 1:
        by_tabs = [re.split(r" *\t[ \t]*", line.strip(" \t")) for _, line in lines]  # A word may hold a space.
        widths = Counter(map(len, rows))
        if len(set(map(len, by_tabs))) > 1 or len(by_tabs[0]) == 1:
            usual = max(widths, key=lambda width: (width > 1, widths[width]))
            number, line = next(found for found, row in zip(lines, rows, strict=True) if len(row) != usual)
            raise UserError(
                f"{name}, line {number}: {line.strip()!r:.60} does not have the {usual} columns of its sentence; write "
                "one word a line, with the word first and its tag last"
            )
        rows = by_tabs
    return [Word(number, row[0], row[-1] if row[1:] else None) for (number, _), row in zip(lines, rows, strict=True)]
