"""Reads the rows of labelled tables. What their labels mean is settled later, once the whole column is known."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.cells import Column, as_text, open_columns
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.labels import (
    MAX_CELL,
    MAX_CLASSES,
    Labeller,
    Tally,
    as_number,
    check_label,
    named,
    spell,
)
from bert_engine.data.examples.reading import Reader, group_key, text_key
from bert_engine.data.files import File, Part, Table, name_some
from bert_engine.data.files.class_folders import class_folders
from bert_engine.data.files.records import fold
from bert_engine.support.errors import UserError
from bert_engine.tasks.classify.config import ClassifyConfig
from bert_engine.tasks.classify.totals import TotalCheck

UNLABELLED = -1  # the code of a row that only a teacher labels

_EXCERPT = 500  # characters of a text that a table of mistakes shows
_LABEL = "data.label_column"
_SECOND_TEXTS = {
    "premise": ("hypothesis",),
    "claim": ("evidence",),
    "text": ("text_pair", "text2", "hypothesis"),
    "query": ("passage", "document"),
    "question": ("passage", "sentence"),
}
_FIRST_OF_TWO = re.compile(r"(.*?)(1|(?<=[_ ])a)")
_FLAGS, _ROWS_TO_TELL = {"0", "1", "0.0", "1.0", "true", "false", "True", "False", "TRUE", "FALSE"}, 100
_CHOICES = re.compile(r'\{"choices": ?(\[.*\])\}')
_MAY_BE_SEVERAL = re.compile(r"[\[{|;,]")


class LabelledRow(NamedTuple):
    first: str
    second: str | None
    code: int  # of its label's cell
    place: str
    groups: list[int]
    weight: float


def text_columns(data: ReadingConfig) -> list[Column]:
    return [Column(data, key) for key in ("text_column", "pair_column") if getattr(data, key)]


class LabelledRows:
    """`cells` counts the distinct cells of labels. A list or a mapping is spelled as JSON, whatever its format."""

    def __init__(self, reader: Reader, labeller: Labeller, config: ClassifyConfig) -> None:
        self._reader, self._labeller, self._texts, self._separator = (
            reader,
            labeller,
            text_columns(reader.data),
            config.separator,
        )
        self._is_taught = bool(config.teacher)
        named_columns = reader.data.label_column
        self._several = named_columns if isinstance(named_columns, tuple) and named_columns[1:] else ()
        self._names = 0  # distinct cells that can only be classes
        self.cells = Tally()
        self.class_names: Sequence[str] | None = None  # a data set's own

    def read(self, parts: Sequence[Part]) -> Iterator[LabelledRow]:
        empty, filled = None, False
        for row in self._all_rows(parts):
            if row.first.strip() or (row.second or "").strip():
                filled = True
            else:
                empty = empty or row.place
                self._reader.note(row.place, "the text is empty")
            yield row
        if empty and not filled:
            raise UserError(f"{empty}: the text is empty, as in every row; check data.text_column")

    def _all_rows(self, parts: Sequence[Part]) -> Iterator[LabelledRow]:
        reader, label = self._reader, Column(self._reader.data, "label_column", "label", "labels")
        usual = {column.key: column.names[0] for column in (*self._texts, label)}
        if folders := class_folders(parts, usual):
            if folders.passed_over:
                reader.report(f"Passed over, as in no class's folder: {name_some(folders.passed_over)}")
            yield from self._rows(folders, usual)
            return
        for part in parts:
            may_be_lines = self._is_taught and isinstance(part, File) and len(self._texts) == 1
            if may_be_lines and isinstance(part, File) and not open_columns(part, reader.data, *self._texts, label)[0]:
                yield from self._lines(part)
                continue
            table, wanted = reader.open(part, *self._texts, label)
            lacks_labels = not table.sources_of(wanted[_LABEL]) and not (label.is_given and reader.trains)
            if lacks_labels and not label.is_given and not self._is_taught:
                _offer_flags(table)
            if self._several or (self._is_taught and lacks_labels):
                del wanted[_LABEL]
            if self._several:
                wanted |= {f"{_LABEL}[{index}]": name for index, name in enumerate(self._several)}
            yield from self._rows(table, wanted)

    def _lines(self, file: File) -> Iterator[LabelledRow]:
        self._reader.refuse_columns(file, "plain text")
        for number, line in file.lines():
            if line.strip():
                yield LabelledRow(line, None, UNLABELLED, f"{file.name}, line {number}", [], 1.0)

    def _rows(self, table: Table, wanted: Mapping[str, str]) -> Iterator[LabelledRow]:
        reader, count, totals = self._reader, len(self._texts), TotalCheck()
        has_classes = _LABEL in wanted and table.class_names(wanted[_LABEL]) is not None
        class_names = self._labeller.class_names(table, wanted[_LABEL]) if has_classes else None
        self.class_names = self.class_names or class_names
        refused = second_texts(wanted["data.text_column"]) if count == 1 else {}
        for record in reader.records(table, wanted, [_LABEL] * self._is_taught, refused):
            texts = [as_text(value, record, key.key) for value, key in zip(record.values, self._texts, strict=False)]
            values, place = record.values[count : len(wanted)], record.place
            hidden = has_classes and values[0] == -1
            if hidden and not self._is_taught:
                reader.leave_out(place, "the data set's -1 means no label")
                continue
            value = dict(zip(self._several, values, strict=True)) if self._several else values[0] if values else None
            cell, code = "" if hidden else self._spell(value, class_names, place), UNLABELLED
            if cell or not self._is_taught:
                if is_new := cell not in self.cells:
                    self._check_new(cell, place)
                totals.add(texts[0], cell, is_new, place)
                code = self.cells.code(cell, place)
            second = texts[1] if count > 1 else None
            yield LabelledRow(texts[0], second, code, place, reader.groups(record), reader.weight(record))
        totals.finish()

    def _spell(self, value: Any, class_names: Sequence[str] | None, place: str) -> str:
        if isinstance(value, str | list | dict) and len(value) > (MAX_CELL if isinstance(value, str) else MAX_CLASSES):
            raise UserError(
                f"{place}: a cell of labels may have {MAX_CELL:,} characters and {MAX_CLASSES:,} labels, and this has "
                f"{len(value):,}; mend the row, or check {_LABEL}"
            )
        if isinstance(value, dict) and isinstance(value.get("choices"), list):  # Label Studio's, for several labels
            value = value["choices"]
        elif isinstance(value, str) and (choices := _CHOICES.fullmatch(value)):
            value = choices[1]
        if isinstance(value, list):
            return json.dumps([named(item, class_names, place) for item in value])
        if isinstance(value, dict):
            return json.dumps({str(name): named(item, None, place) for name, item in value.items()})
        return named(value, class_names, place)

    def _check_new(self, cell: str, place: str) -> None:
        """Refuses at once what is past a limit however the column is read."""
        if not _MAY_BE_SEVERAL.search(cell) and not (self._separator and self._separator in cell):
            check_label(cell, place, self._names)
            self._names += as_number(cell) is None


def describe_rows(rows: Sequence[LabelledRow], weighted: bool) -> Examples:
    """Returns the columns of their examples beside the tokens. A pair's copies include those in the other order."""
    texts = [[text for text in (row.first, row.second) if text is not None] for row in rows]
    keys = [list(map(text_key, some)) for some in texts]
    copies = [[group_key(*map(str, sorted(own))), *row.groups] for own, row in zip(keys, rows, strict=True)]
    return Examples(
        targets=Ragged.cut(np.array([row.code for row in rows])),
        groups=Ragged.of(copies, np.int64),
        ties=Ragged.of([own[:-1] for own in keys], np.int64),
        origin=Ragged.of_texts([row.place for row in rows]),
        excerpt=Ragged.of_texts([" | ".join(text[:_EXCERPT] for text in some) for some in texts]),
        **({"weights": Ragged.cut(np.array([row.weight for row in rows], np.float32))} if weighted else {}),
    )


def _offer_flags(table: Table) -> None:
    """Asks about a table that has no column of labels, but several of flags."""
    wanted = {name: name for name in table.columns}
    head = [record.values for record in islice(table.records(wanted, optional=wanted), _ROWS_TO_TELL)]
    flags = [name for name, *cells in zip(wanted, *head, strict=True) if {spell(cell) for cell in cells} <= _FLAGS]
    if flags[1:] and head[1:]:
        raise UserError(
            f"{table.name} has no column 'label'; if each label has a column, set {_LABEL}=[{','.join(flags):.300}], "
            f"and otherwise name one of {name_some(table.columns, 20)}"
        )


def second_texts(first: str) -> dict[str, str]:
    """Returns the columns that make a pair with `first`, by their usual names."""
    match = _FIRST_OF_TWO.fullmatch(fold(first))
    names = [match[1] + ("2" if match[2] == "1" else "b")] if match and match[1] else _SECOND_TEXTS.get(fold(first), ())
    return {name: f"make it the second text with data.pair_column={name}" for name in names}
