"""Reads spans of characters, as doccano, Prodigy, spaCy and Label Studio export them."""

import ast
import json
from collections.abc import Iterator, Mapping
from typing import Any

from bert_engine.data.examples.cells import Column, as_text
from bert_engine.data.examples.labels import spell
from bert_engine.data.examples.reading import REJECTIONS, Reader
from bert_engine.data.files import Record, Table
from bert_engine.support.errors import UserError
from bert_engine.tasks.tag.offsets import LabelledSpan, LabelledText, in_characters
from bert_engine.tasks.tag.words import MAX_CHARACTERS, check_length

_TEXT, _SPANS = "data.text_column", "data.label_column"
_OWN_COLUMNS = ("spans", "entities", "ents", "annotations")
_FORMS = 'a list such as [0, 5, "PER"], or a mapping with start, end and label'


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
    """Returns each row that was labelled and not rejected, with its text and its spans."""
    name = reader.data.text_column
    is_nested = not table.sources_of(name) and bool(table.sources_of("data"))
    wanted = {_TEXT: "data" if is_nested else name, _SPANS: column}
    records, rows = [], []
    for record in reader.records(table, wanted, optional=[_SPANS]):
        given, cell = record.values[:2]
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
            accepted = [one for one in items if not (isinstance(one, Mapping) and one.get("answer") in REJECTIONS)]
            if len(accepted) < len(items):
                reader.note(record.place, "a span that was rejected is not used")
            records.append(record)
            rows.append(LabelledText(record.place, text, [s for one in accepted for s in _as_spans(one, record.place)]))
    return zip(records, (row.text for row in rows), in_characters(rows, reader), strict=True)


def _as_items(value: Any) -> list[Any] | None:
    if isinstance(value, str) and len(value) <= MAX_CHARACTERS and value.lstrip().startswith(("[", "{")):
        value = _parsed(value.strip())
    items = value.get("entities") if isinstance(value, dict) else value  # as spaCy's training examples have them
    return items if isinstance(items, list) else None


def _parsed(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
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
