"""Finds the delimiter of a table from its first lines, where no header shows it."""

import csv
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from bert_engine.support.errors import UserError

DELIMITERS = ",;\t|"
_AGREEING = 0.9  # The share of rows that must be equally wide. The last may be cut short, and one may be damaged.


def split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def usual_width(head: Sequence[str], delimiter: str) -> tuple[float, int]:
    """Returns the share of rows that have the most common number of fields, and that number."""
    best = (0.0, 1)
    for quoting in (csv.QUOTE_NONE, csv.QUOTE_MINIMAL):
        rows = csv.reader(head, delimiter=delimiter, quoting=quoting, skipinitialspace=True)
        with suppress(IndexError):
            widths = Counter(len(row) for row in rows if "".join(row).strip())
            width, count = widths.most_common(1)[0]
            best = max(best, (count / widths.total(), width))
    return best


def fitting_delimiters(head: Sequence[str]) -> list[str]:
    """Returns those that split nearly all rows into equally many fields. Texts seldom hold a tab, so that wins."""
    shapes = {delimiter: usual_width(head, delimiter) for delimiter in DELIMITERS}
    fitting = [delimiter for delimiter, (share, width) in shapes.items() if width > 1 and share >= _AGREEING]
    return ["\t"] if "\t" in fitting else fitting


def find_delimiter(head: Sequence[str], name: str, usual: str) -> str:
    """Returns the delimiter of a table without a header. `usual` is the one that the file's suffix stands for."""
    fitting = [usual] if usual == "\t" else fitting_delimiters(head) or [usual]
    if len(fitting) > 1:
        raise UserError(
            f"{name}: both {fitting[0]!r} and {fitting[1]!r} split its rows evenly; set data.delimiter to the one "
            "between its columns"
        )
    return fitting[0]
