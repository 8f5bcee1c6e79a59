"""Reads questions with their contexts and answers, in SQuAD's forms and in plain columns."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.cells import Column, as_text, is_within_word, open_columns, require_table
from bert_engine.data.examples.labels import as_number, spell
from bert_engine.data.examples.reading import Reader
from bert_engine.data.examples.unlabelled import kept_columns
from bert_engine.data.files import Part, Record, Table
from bert_engine.data.files.squad import by_question
from bert_engine.support.errors import UserError

MAX_CHARACTERS = 1_000_000  # of a context, whose tokens with their offsets take some hundred bytes a character
_QUESTION, _CONTEXT, _ANSWERS = "data.text_column", "data.pair_column", "data.label_column"
_ANSWER_COLUMNS = ("answers", "answer", "answer_text", "label")
_OPTIONAL = ("answer_start", "is_impossible")


class Question(NamedTuple):
    text: str
    context: str
    answers: list[str]  # all that are right; none if the context has no answer
    span: tuple[int, int] | None  # the characters of the first answer that the context has
    groups: list[int]
    weight: float


def read_questions(reader: Reader, parts: Sequence[Part]) -> Iterator[Question]:
    for part in parts:
        table, wanted = _open(part, reader.data, Column(reader.data, "label_column", *_ANSWER_COLUMNS))
        wanted |= {name: name for name in _OPTIONAL if table.sources_of(name)}
        for record in reader.records(table, wanted, _OPTIONAL):
            if question := _question(reader, record, dict(zip(wanted, record.values, strict=False))):
                yield question
    reader.finish()


def questions_to_predict(part: Part, data: ReadingConfig, keep: Sequence[str]) -> Iterator[Sequence[Any]]:
    """Yields each question and its context, and then its cells under `keep`."""
    table, wanted = _open(part, data, keep_blank=True)
    kept = kept_columns(table, keep)
    for record in table.records(wanted | kept, kept):
        question, context, *cells = record.values
        yield as_text(question, record, _QUESTION), _context(context, record), *cells


def _open(part: Part, data: ReadingConfig, *more: Column, keep_blank: bool = False) -> tuple[Table, dict[str, str]]:
    question = Column(data, "text_column", "question", "query", "text")
    columns = (question, Column(data, "pair_column", "context", "passage", "paragraph"), *more)
    found, wanted = open_columns(part, data, *columns, keep_blank=keep_blank)
    table = by_question(require_table(found, part))
    return table, {column.key: column.found_in(table) or wanted[column.key] for column in columns}


def _context(cell: Any, record: Record) -> str:
    if len(context := as_text(cell, record, _CONTEXT)) > MAX_CHARACTERS:
        raise UserError(f"{record.place}: a context may have {MAX_CHARACTERS:,} characters; got {len(context):,}")
    return context


def _question(reader: Reader, record: Record, cells: dict[str, Any]) -> Question | None:
    text, context = as_text(cells[_QUESTION], record, _QUESTION), _context(cells[_CONTEXT], record)
    is_impossible = spell(cells.get("is_impossible")).lower() in ("true", "1")
    if not text.strip() or not context.strip():
        reader.leave_out(record.place, "the question or its context is empty")
        return None
    if cells[_ANSWERS] is None and not is_impossible:
        reader.leave_out(record.place, "its answer is null; an empty one says that the context has none")
        return None
    answers = [] if is_impossible else _answers(cells[_ANSWERS], cells.get("answer_start"), context, record)
    spans = (_locate(reader, record, context, answer, start) for answer, start in answers)
    span = next(filter(None, spans), None)
    if answers and not span:
        if reader.trains:
            reader.leave_out(record.place, "its answer is not in its context")
            return None
        reader.note(record.place, "the answer is not in its context, so no span can match it")
    texts = list(dict.fromkeys(answer.strip() for answer, _ in answers))
    return Question(text, context, texts, span, reader.groups(record), reader.weight(record))


def _answers(cell: Any, start: Any, context: str, record: Record) -> list[tuple[str, int | None]]:
    """Returns the text of each answer, and its first character if the row names that."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("{", "[") and cell.strip() not in context:
        cell = _parsed(cell)
    if isinstance(cell, dict):
        cell, start = _text_of(cell, record), cell.get("answer_start")
    items, starts = (one if isinstance(one, list) else [one] for one in (cell, start))
    answers = []
    for item, own in zip(items, [*starts, *[None] * len(items)], strict=False):
        item, own = (_text_of(item, record), item.get("answer_start")) if isinstance(item, dict) else (item, own)
        if (text := as_text(item, record, _ANSWERS)).strip():
            number = as_number(spell(own))
            answers.append((text, int(number) if number is not None and 0 <= number <= MAX_CHARACTERS else None))
    return answers


def _text_of(answer: dict[str, Any], record: Record) -> Any:
    if "text" not in answer:
        raise UserError(f"{record.place}: an answer must have 'text', and may have 'answer_start'; got {answer!r:.60}")
    return answer["text"]


class _WithoutCalls(ast.NodeTransformer):
    """pandas writes a list as array([515], dtype=int32)."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return node.args[0] if node.args else node


def _parsed(cell: str) -> Any:
    """Returns the JSON or the Python literal in a CSV's cell, or else the cell."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(_WithoutCalls().visit(ast.parse(cell.strip(), mode="eval")))
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        return cell


def _locate(reader: Reader, record: Record, context: str, answer: str, start: int | None) -> tuple[int, int] | None:
    """Returns the answer's characters, without blanks at its edges. Its own text counts for more than `start`."""
    text = answer.strip()
    if start is None:
        place, again = _first_two_places(context, text)
        if again >= 0:
            reader.note(record.place, "the answer has no answer_start and is in its context twice, so the first counts")
    elif not context.startswith(text, place := start + answer.index(text)):
        in_utf16 = len(context.encode("utf-16-le")[: 2 * place].decode("utf-16-le", "ignore"))  # as JavaScript counts
        near = (context.rfind(text, 0, in_utf16 + len(text)), context.find(text, in_utf16))
        place = min((one for one in near if one >= 0), key=lambda one: abs(one - in_utf16), default=-1)
        if place not in (-1, in_utf16):
            reader.note(record.place, "the answer is not at its answer_start, so the nearest place that has it counts")
    return (place, place + len(text)) if place >= 0 else None


def _first_two_places(context: str, text: str) -> list[int]:
    """Returns -1 for one that is missing. A place within a word counts only where there is no other."""
    places = [match.start() for match in re.finditer(re.escape(text), context)]
    whole = [at for at in places if not is_within_word(context, at) and not is_within_word(context, at + len(text))]
    return [*(whole or places), -1, -1][:2]
