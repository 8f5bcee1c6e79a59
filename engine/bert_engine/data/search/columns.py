"""Finds which columns of a table hold the query, its documents, their labels and a teacher's scores."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.cells import Column, open_columns, require_table
from bert_engine.data.files import Part, Table, text_columns
from bert_engine.data.files.records import fold
from bert_engine.support.errors import UserError

QUERY_NAMES = (
    *("anchor", "query", "question", "text"),
    *("sentence1", "sentence_1", "sentence_a", "question1", "text1", "text_a", "sent0", "sent1"),
)
DOCUMENT_NAMES = (
    *("positive", "document", "passage", "answer", "pair"),
    *("pos", "positives", "positive_passages", "positive_ctxs", "documents", "docs", "passages", "doc"),
    *("context", "answers"),
    *("sentence2", "sentence_2", "sentence_b", "question2", "text2", "text_b", "text_pair", "sent1", "sent2", "text"),
)
_NEGATIVES = re.compile(r"(hard[_ -]?)?neg(atives?|s)?([_ -]?([0-9]+|passages?|ctxs|doc(ument)?s?|texts?|answers?))?")
_ROLES = {
    "label": re.compile(r"labels?|gold_label|rel|relevan(ce|t)|is_(duplicate|match|relevant|selected)|match|grade"),
    "score": re.compile(r"((teacher|ce|similarity|relatedness|relevance)_)?scores?|similarity|margins?|logits?"),
    "positive_scores": re.compile(r"pos(itives?)?_scores?"),
    "negative_scores": re.compile(r"neg(atives?)?_scores?"),
    "prompt": re.compile(r"prompt"),
}


@dataclass(frozen=True)
class Columns:
    table: Table
    query: str
    document: str  # the positive, unless the row has labels for it
    negatives: Sequence[str]
    roles: dict[str, str]  # the column of each further role that the table has
    unused: Sequence[str]  # not those that data.ignore_columns names


def open_pairs(part: Part, data: ReadingConfig, keep_blank: bool = False) -> tuple[Table, dict[str, str]]:
    """Returns the table, and the columns of the query and of the document by their keys."""
    query, document = Column(data, "text_column", *QUERY_NAMES), Column(data, "pair_column", *DOCUMENT_NAMES)
    found, wanted = open_columns(part, data, query, document, keep_blank=keep_blank)
    table = require_table(found, part)
    if table.has_header:
        ignored = set(map(fold, data.ignore_columns))
        for column, other in ((query, document), (document, query)):
            taken = {fold(wanted[other.key])} if column is document or len(other.names) == 1 else set()
            usual = (name for name in column.names if table.sources_of(name) and name not in ignored | taken)
            wanted[column.key] = next(usual, column.names[0])
    return table, wanted


def find_columns(
    part: Part, data: ReadingConfig, negatives: Sequence[str] | None, required: bool, takes_prompts: bool
) -> Columns:
    """`negatives` is `task.negative_columns`. Unless they are `required`, the table may lack them, and its labels."""
    table, wanted = open_pairs(part, data)
    names, ignored = table.all_columns(), set(map(fold, data.ignore_columns))
    for key, name in wanted.items():
        if names and not table.sources_of(name):
            table.find(name, key)  # which names the columns that there are
    query, document = wanted.values()
    taken = {own for name in (query, document, data.group_column or query) for own in table.sources_of(name)}
    free = [name for name in names if name not in taken and fold(name) not in ignored]
    roles = {}
    label = data.label_column
    if not isinstance(label, str):
        raise UserError("data.label_column must name one column for this task")
    if label != "label" and (required or fold(label) in map(fold, names)):
        roles["label"] = table.find(label, "data.label_column")
        free = [name for name in free if name != roles["label"]]
    if negatives is not None:
        given = [name for name in negatives if required or fold(name) in map(fold, names)]
        found = [table.find(name, "task.negative_columns") for name in given]
    elif table.has_header:
        found = [name for name in free if _NEGATIVES.fullmatch(fold(name))]
    else:
        found = [name for name in text_columns(table) if name in free]
    free = [name for name in free if name not in found]
    for role, pattern in _ROLES.items():
        matching = [name for name in free if pattern.fullmatch(fold(name))]
        if len(matching) > 1 and role not in roles:
            raise UserError(
                f"{table.name}: each of {', '.join(matching)} could be the {role.replace('_', ' ')}; "
                f"leave all but one out, as with data.ignore_columns=[{','.join(matching[1:])}]"
            )
        if matching and (takes_prompts or role != "prompt"):
            roles.setdefault(role, matching[0])
    unused = [name for name in free if name not in roles.values()]
    if unused and not table.has_header:
        raise ask_about(table, unused[0])
    return Columns(table, query, document, found, roles, unused)


def ask_about(table: Table, column: str) -> UserError:
    return UserError(
        f"{table.name}: the column {column!r:.60} may tell how well a pair matches. If it does, set "
        f"data.label_column={column:.60}, and otherwise data.ignore_columns=[{column:.60}]"
    )
