"""Reads spans of characters, as doccano, Prodigy, spaCy and Label Studio export them."""

import ast
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bert_engine.data.examples.cells import Column, as_text
from bert_engine.data.examples.labels import spell
from bert_engine.data.examples.reading import Reader
from bert_engine.data.files import Record, Table
from bert_engine.support.errors import UserError
from bert_engine.tasks.tag.words import MAX_CHARACTERS, check_length

_TEXT, _SPANS, _ANSWER = "data.text_column", "data.label_column", "whether it was accepted"
_OWN_COLUMNS = ("spans", "entities", "ents", "annotations")
_FORMS = 'a list such as [0, 5, "PER"], or a mapping with start, end and label'


class LabelledSpan(NamedTuple):
    start: int
    end: int
    kind: str
    text: str | None = None  # as the tool saw it


def find_span_column(table: Table, reader: Reader) -> str | None:
    """Returns the column whose first filled cell is a list of spans, if any is."""
    label, present = Column(reader.data, "label_column", *_OWN_COLUMNS, "label", "labels"), table.all_columns()
    wanted = {name: name for name in present if name.casefold() in map(str.casefold, label.names)}
    empty = None
    for record in table.records(wanted, optional=wanted) if wanted else ():
        cells = {name: _as_items(value) for name, value in zip(wanted, record.values, strict=True)}
        if found := next(
            (name for name, items in cells.items() if items and isinstance(items[0], list | tuple | dict)), None
        ):
            return found
        empty = empty or next((name for name, items in cells.items() if items == []), None)
        if all(items != [] and value for items, value in zip(cells.values(), record.values, strict=True)):
            return None
    return empty if not table.sources_of("tokens") or table.sources_of("text") else None


def read_spans(table: Table, column: str, reader: Reader) -> Iterator[tuple[Record, str, list[LabelledSpan]]]:
    """Yields each row that was labelled and not rejected, with its text and its spans."""
    name = reader.data.text_column
    is_nested = not table.sources_of(name) and bool(table.sources_of("data"))
    wanted = {_TEXT: "data" if is_nested else name, _SPANS: column}
    wanted |= {_ANSWER: "answer"} if "answer" in table.all_columns() else {}
    for record in reader.records(table, wanted, optional=(_SPANS, _ANSWER)):
        given, cell = record.values[:2]
        if _ANSWER in wanted and (answer := record.values[2]) in ("reject", "ignore"):
            reader.leave_out(record.place, f"its answer is {answer}")
            continue
        if is_nested and isinstance(given, dict):
            if name not in given:
                raise UserError(
                    f"{record.place}: its data has no {name!r}; set {_TEXT} to one of {', '.join(given):.200}"
                )
            given = given[name]
        text, items = as_text(given, record, _TEXT), _as_items(cell)
        check_length(len(text), record.place)
        if items is None and spell(cell):
            raise UserError(f"{record.place}: {column} must be a list of spans; got {cell!r:.60}. Mend the row")
        items = _annotation(items or [], record, reader) if is_nested and column == "annotations" else items or []
        if items is not None:
            spans = [span for item in items for span in _as_spans(item, record.place)]
            yield record, text, _checked(text, spans, record.place, reader)


def _as_items(value: Any) -> list[Any] | None:
    if not (isinstance(value, str) and len(value) <= MAX_CHARACTERS and value.lstrip().startswith("[")):
        return value if isinstance(value, list) else None
    for parse in (json.loads, ast.literal_eval):
        try:
            return found if isinstance(found := parse(value.strip()), list) else None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _annotation(annotations: list[Any], record: Record, reader: Reader) -> list[Any] | None:
    """Returns the spans of a Label Studio task: those of its ground truth, or else of its last annotation."""
    done = [one for one in annotations if isinstance(one, dict) and not one.get("was_cancelled")]
    if not done:
        reader.leave_out(record.place, "it was skipped" if annotations else "nobody has labelled it")
        return None
    if done[1:]:
        reader.note(record.place, "there are several annotations, of which the ground truth or else the last is used")
    results = next((one for one in done if one.get("ground_truth")), done[-1]).get("result") or []
    values = [result.get("value") if isinstance(result, dict) else None for result in results]
    spans = [value for value in values if isinstance(value, dict) and value.get("labels") is not None]
    if len(spans) < len(results):
        reader.note(record.place, "a result that is no span, such as a relation, is not used")
    return spans


def _as_spans(item: Any, place: str) -> list[LabelledSpan]:
    start, end, kinds, text = (*item, None) if isinstance(item, list | tuple) and len(item) == 3 else (None,) * 4
    if isinstance(item, Mapping):
        start, end, kinds = (
            next((item[name] for name in names if item.get(name) is not None), None)
            for names in (("start", "start_offset"), ("end", "end_offset"), ("label", "labels", "type"))
        )
        text = item.get("text")
    names = [spell(kind) for kind in (kinds if isinstance(kinds, list) else [kinds])]
    if not (str(start).isdecimal() and str(end).isdecimal() and names and all(names)):
        raise UserError(f"{place}: a span must be {_FORMS}; got {item!r:.80}. Mend the row")
    return [
        LabelledSpan(int(str(start)), int(str(end)), name, text if isinstance(text, str) else None) for name in names
    ]


def _checked(text: str, spans: list[LabelledSpan], place: str, reader: Reader) -> list[LabelledSpan]:
    """Returns them in characters, without blanks at their ends. A tool in a browser counts an emoji as two."""
    converted = _from_utf16(text, spans) if not text.isascii() and max(text) > "\uffff" else None
    if converted and _faults(text, converted) < _faults(text, spans):
        reader.note(place, "the spans count an emoji as two characters, and are converted")
        spans = converted
    trimmed = []
    for span in spans:
        own = text[span.start : span.end]
        if not _fits(text, span):
            theirs = "" if span.text is None else f", which is to be {span.text!r:.60},"
            raise UserError(
                f"{place}: the span from {span.start} to {span.end}{theirs} does not fit the text, which has "
                f"{len(text):,} characters and there {own!r:.60}; mend the row"
            )
        start = span.end - len(own.lstrip())
        if own.strip():
            trimmed.append(LabelledSpan(start, start + len(own.strip()), span.kind))
        else:
            reader.note(place, "a span of nothing but blanks is not used")
    return list(dict.fromkeys(trimmed))


def _fits(text: str, span: LabelledSpan) -> bool:
    """Label Studio spells a line break within a span as two characters."""
    if not span.start < span.end <= len(text):
        return False
    own = text[span.start : span.end].replace("\\n", " ").split()
    return span.text is None or own == span.text.replace("\\n", " ").split()


def _faults(text: str, spans: list[LabelledSpan]) -> tuple[int, int]:
    """Returns how many spans do not fit, and how many of their ends lie within a word or on a blank."""
    within = sum(text[max(at - 1, 0) : at + 1].isalnum() and 0 < at < len(text) for span in spans for at in span[:2])
    on_blanks = sum((own := text[span.start : span.end]) != own.strip() for span in spans)
    return sum(not _fits(text, span) for span in spans), within + on_blanks


def _from_utf16(text: str, spans: list[LabelledSpan]) -> list[LabelledSpan] | None:
    places, units = {0: 0}, 0
    for index, character in enumerate(text, 1):
        units += 1 + (character > "\uffff")
        places[units] = index
    if any(span.start not in places or span.end not in places for span in spans):
        return None
    return [span._replace(start=places[span.start], end=places[span.end]) for span in spans]
