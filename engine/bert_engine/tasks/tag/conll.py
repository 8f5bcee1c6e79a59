"""Reads the lines of CoNLL files: a word a line, in columns, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from bert_engine.data.config import Quoting
from bert_engine.data.files import File
from bert_engine.support.errors import UserError

TAG = re.compile(r"O|[BIESLUM][-_]\S+")
NUMBER = re.compile(r"[0-9]+([-.][0-9]+)?")  # of a row
_BLANKS = re.compile(r"[ \t]+")  # Other white space, such as a no-break space, can be a word.
_COMMENT = re.compile(r"#[ \t]+[^ \t=]+([ \t]\w+)?[ \t]*=")  # Such as: # sent_id = 7
_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_LINES_TO_TELL, _LONGEST_LINE = 200, 100_000


class Block(NamedTuple):
    """The lines of a sentence."""

    numbers: list[int]
    rows: list[list[str]]


def read_blocks(file: File, quoting: Quoting = "auto", width: int | None = None) -> Iterator[Block]:
    """`width` is the file's usual number of columns, where that is known."""
    lines: list[tuple[int, str]] = []
    quoted = _is_quoted(file) if quoting == "auto" else quoting == "double"
    for number, written in file.lines():
        if len(written) > _LONGEST_LINE:
            raise UserError(
                f"{file.name}, line {number}: a line of CoNLL may have {_LONGEST_LINE:,} characters, and this has "
                f"{len(written):,}; write one word a line"
            )
        line = "\t".join(map(_unquoted, written.split("\t"))) if quoted and '"' in written else written
        if line.strip() and not line.lstrip().startswith("-DOCSTART-"):
            if lines or not _is_comment(line):
                lines.append((number, line))
        elif lines:
            yield _block(lines, file.name, width)
            lines = []
    if lines:
        yield _block(lines, file.name, width)


def looks_like_conll(file: File) -> bool:
    """Returns whether its first lines have a column of tags with an O among them, or CoNLL-U's ten. No prose has."""
    starts = (line[:_LONGEST_LINE] for _, line in islice(file.lines(), _LINES_TO_TELL))
    lines = [line for line in starts if line.strip() and not _is_comment(line)]
    rows = [line.split("\t" if "\t" in line.strip() else None) for line in lines]
    if rows and all(len(row) == 10 and NUMBER.fullmatch(row[0]) for row in rows if row[0][:1] != "#"):
        return True
    for place in range(1, min(max(map(len, rows), default=0), 10) + 1):
        cells = [row[-place].strip(' "') for row in rows if len(row) >= max(place, 2)]
        if len(rows) > 1 and "O" in cells and 2 * sum(bool(TAG.fullmatch(cell)) for cell in cells) > len(rows):
            return True
    return False


def has_empty_lines(file: File) -> bool:
    """Returns whether one lies between its first lines."""
    return "\n\n" in "\n".join(line.strip() for _, line in islice(file.lines(), _LINES_TO_TELL)).strip()


def _is_quoted(file: File) -> bool:
    """Returns whether each quote is one that a spreadsheet adds: to a cell with a quote or a comma, or to all cells."""
    for cells in (line.split("\t") for _, line in file.lines() if '"' in line):
        found = [_QUOTED.fullmatch(cell) for cell in cells if '"' in cell]
        if not all(match and (len(found) == len(cells) or re.search('[",;]', match[1])) for match in found):
            return False
    return True


def _unquoted(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _is_comment(line: str) -> bool:
    """Takes a line above a sentence. "#" and "#tag" are words too."""
    if not line.lstrip().startswith("#"):
        return False
    fields = line.split()
    return bool(_COMMENT.match(line)) or (fields[0] == "#" and len(fields) > 2 and not TAG.fullmatch(fields[-1]))


def _fields(line: str) -> list[str]:
    fields = _BLANKS.split(line.strip(" \t"))
    # A word that is itself a blank has left only its tag.
    return ["", *fields] if len(fields) == 1 and line[0] in " \t" and TAG.fullmatch(fields[0]) else fields


def _block(lines: list[tuple[int, str]], name: str, width: int | None) -> Block:
    """A line that lacks a column would otherwise give another column for its tag."""
    above = next(
        (at for at, (_, line) in enumerate(lines) if line[0] != "#" or any(map(TAG.fullmatch, line.split()))), 0
    )
    if above and len(first := _fields(lines[above][1])) > 2 and first[0] == "1":
        lines = lines[above:]  # Where the rows have numbers, no word begins a line.
    rows = [_fields(line) for _, line in lines]
    widths = Counter(map(len, rows))
    if len(widths) > 1 or (width and width not in widths):
        by_tabs = [re.split(r" *\t[ \t]*", line.strip(" \t")) for _, line in lines]  # A word may hold a space.
        if len(set(map(len, by_tabs))) == 1 and len(by_tabs[0]) > 1:
            rows = by_tabs
        elif len(widths) > 1:
            usual = max(widths, key=lambda count: (count > 1, widths[count]))
            number, line = next(found for found, row in zip(lines, rows, strict=True) if len(row) != usual)
            raise UserError(
                f"{name}, line {number}: {line.strip()!r:.60} does not have the {usual} columns of its sentence; write "
                "one word a line, with its tag beside it"
            )
    return Block([number for number, _ in lines], rows)
