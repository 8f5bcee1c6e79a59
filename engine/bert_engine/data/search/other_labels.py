"""Asks about an unused column that may be a pair's label by another name, so that no non-match passes for a match."""

import math
import re

from bert_engine.data.files.records import fold
from bert_engine.data.search.columns import Columns, ask_about
from bert_engine.data.search.values import as_grade

_TELLING_NAME = re.compile(r"label|score|relevan|judg|similar|rating|verdict|duplicate|(^|[^a-z])(grade|match)")
_ID = re.compile(r"(.*[^a-z]|[a-z]?|doc|query)(id|idx|index)[0-9]*|unnamed: .*")  # It may have small numbers too.
_LOWEST, _HIGHEST = -1, 5  # of the usual grades and similarities


def refuse_other_labels(columns: Columns) -> None:
    """Flags may always be labels. So may grades, or a telling name, unless the second text is called a positive."""
    if columns.roles.keys() - {"prompt"}:
        return
    says_positive = bool(columns.negatives) or fold(columns.document).startswith("pos")
    seen = {name: set[object]() for name in columns.unused if not _ID.fullmatch(fold(name))}
    telling = [] if says_positive else [name for name in seen if _TELLING_NAME.search(fold(name))]
    wanted = {name: name for name in seen}
    for record in columns.table.records(wanted, optional=wanted) if seen else ():
        for name, cell in zip(wanted, record.values, strict=True):
            if name not in seen or cell is None or cell != cell or cell == "":
                continue
            grade = as_grade(cell)
            if not (name in telling or grade in (-1, 0, 1) or (not says_positive and _LOWEST <= grade <= _HIGHEST)):
                del seen[name]
            elif len(seen[name]) < 2:
                seen[name].add(repr(cell) if math.isnan(grade) else grade)
        if not seen:
            return
    if label := next((name for name, values in seen.items() if len(values) > 1), None):
        raise ask_about(columns.table, label)
