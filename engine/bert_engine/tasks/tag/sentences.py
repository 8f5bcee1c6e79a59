"""Reads sentences with their tags, or texts with their spans, from CoNLL files and from tables."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.cells import Column, as_list, as_text, open_columns
from bert_engine.data.examples.labels import Labeller, Tally, check_label, named, spell
from bert_engine.data.examples.reading import Reader
from bert_engine.data.examples.unlabelled import cells_to_predict
from bert_engine.data.files import File, Part, Record, Table
from bert_engine.data.files.tables import TABLE_SUFFIXES, TAGGED_SUFFIXES
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Row
from bert_engine.tasks.tag.columns import TAG_COLUMNS, WORD_COLUMNS, ConllFile
from bert_engine.tasks.tag.conll import has_empty_lines, looks_like_conll
from bert_engine.tasks.tag.spans import find_span_column, read_spans
from bert_engine.tasks.tag.words import check_length

_WORDS, _TAGS, _SENTENCE = "data.text_column", "data.label_column", "data.sentence_column"
_SENTENCE_COLUMN = re.compile(r"(sentence|sent)[ _.-]*(#|id|idx|index|no|nr|num|number)?", re.IGNORECASE)
_SEVERAL = re.compile(r"""\S\s+\S|^\s*\[(["'0-9]|[^\]]*,)""")  # words, or the start of a list
_ROWS_TO_TELL = 200


class Sentence(NamedTuple):
    given: list[str] | str  # its words, or its text
    codes: list[Any]  # of each word's tag; for a text, each span's start, end, and codes of B- and I-
    place: str
    groups: Sequence[int] = ()
    weight: float = 1.0


class Sentences:
    """`tags` counts the distinct tags."""

    def __init__(self, reader: Reader, labeller: Labeller, entities: bool) -> None:
        self._reader, self._data, self._labeller, self._entities = reader, reader.data, labeller, entities
        self._columns = _columns(reader.data)
        self.tags = Tally()
        self.class_names: Sequence[str] | None = None  # a data set's own

    def read(self, parts: Sequence[Part]) -> Iterator[Sentence]:
        for part in parts:
            is_conll = isinstance(part, File) and _is_conll(part, self._data)
            yield from self._of_conll(part) if isinstance(part, File) and is_conll else self._of_table(part)

    def code(self, tag: str, place: str, count: int = 1) -> int:
        if tag not in self.tags:
            check_label(tag, place, len(self.tags))
        return self.tags.code(tag, place, count)

    def span_codes(self, spans: Sequence[Sequence[Any]], place: str) -> list[tuple[int, int, int, int]]:
        """Takes each span's start, end and kind."""
        self.code("O", place, 0)
        begins, inside = ("B-", "I-") if self._entities else ("", "")
        return [
            (s[0], s[1], self.code(f"{begins}{s[2]}", place), self.code(f"{inside}{s[2]}", place, 0)) for s in spans
        ]

    def _of_conll(self, file: File) -> Iterator[Sentence]:
        self._reader.refuse_columns(file, "a CoNLL file", "sentence_column")
        for words in ConllFile(file, self._data).tagged(self._reader, self._entities):
            codes = [self._word_code(spell(tag), text, f"{file.name}, line {line}") for line, text, tag in words]
            if words:
                yield Sentence([word.text for word in words], codes, f"{file.name}, line {words[0].line}")

    def _of_table(self, part: Part) -> Iterator[Sentence]:
        reader = self._reader
        table, wanted = reader.open(part, *self._columns)
        is_tagged = any(table.sources_of(name) for name in ("ner_tags", "tags")) and not self._columns[1].is_given
        if not is_tagged and (column := find_span_column(table, reader)):
            return self._of_spans(table, column)
        class_names = self._labeller.class_names(table, wanted[_TAGS])
        self.class_names = self.class_names or class_names
        if (self._data.sentence_column and reader.trains) or _has_a_word_a_row(table, wanted):
            return self._of_word_rows(reader.open(part, *self._columns, keep_blank=True)[0], wanted, class_names)
        return self._of_lists(table, wanted, class_names)

    def _of_lists(self, table: Table, wanted: Mapping[str, str], names: Sequence[str] | None) -> Iterator[Sentence]:
        for record in self._reader.records(table, wanted):
            words, tags = (_items(record, index, key) for index, key in enumerate(wanted))
            place = record.place
            if len(words) != len(tags):
                raise UserError(f"{place}: there are {len(words)} words and {len(tags)} tags; give each word one tag")
            words = [as_text(word, record, _WORDS) for word in words]
            codes = [self._word_code(named(tag, names, place), w, place) for w, tag in zip(words, tags, strict=True)]
            yield Sentence(words, codes, place, self._reader.groups(record), self._reader.weight(record))

    def _of_word_rows(self, table: Table, wanted: Mapping[str, str], names: Sequence[str] | None) -> Iterator[Sentence]:
        given = self._data.sentence_column if self._reader.trains else None
        column, count = given or _sentence_column(table, self._data), 0
        asked = {**wanted, **({_SENTENCE: column} if column else {})}
        for count, records in enumerate(_by_sentence(self._reader.records(table, asked), len(wanted), bool(column)), 1):  # noqa: B007
            words = [as_text(record.values[0], record, _WORDS) for record in records]
            codes = [
                self._word_code(named(r.values[1], names, r.place), w, r.place)
                for w, r in zip(words, records, strict=True)
            ]
            yield Sentence(
                words, codes, records[0].place, self._reader.groups(records[0]), self._reader.weight(records[0])
            )
        if count == 1 and not column:
            raise UserError(
                f"{table.name} has one word a row, and nothing tells where a sentence ends; name the column that does "
                f"as {_SENTENCE}, or put an empty row after each sentence"
            )

    def _of_spans(self, table: Table, column: str) -> Iterator[Sentence]:
        if not self._entities:
            raise UserError(f"{table.name} has spans, which are entities; leave task.entities out")
        for record, text, spans in read_spans(table, column, self._reader):
            place = record.place
            codes = self.span_codes(spans, place)
            yield Sentence(
                text if text.strip() else "", codes, place, self._reader.groups(record), self._reader.weight(record)
            )

    def _word_code(self, tag: str, word: str, place: str) -> int:
        if not tag:
            raise UserError(
                f"{place}: {word!r:.60} has no tag; give every word one, which is O outside an entity. In a CoNLL "
                "file it follows the word, after a space or a tab"
            )
        return self.code(tag, place)


def to_predict(part: Part, data: ReadingConfig, keep: Sequence[str], prefers_text: bool) -> Iterator[Row]:
    """Yields one text, or one list of words, for each row or sentence."""
    words = Column(data, "text_column", *["text"] * prefers_text, *WORD_COLUMNS)
    if not keep and isinstance(part, File) and _is_conll(part, data, may_be_prose=True):
        return ([sentence] for sentence in ConllFile(part, data).words())
    table, wanted = open_columns(part, data, words, keep_blank=True)
    if not keep and table and (column := _sentence_column(table, data)) and _has_a_word_a_row(table, wanted):
        sentences = _by_sentence(table.records(wanted | {_SENTENCE: column}), 1, True)
        return ([[as_text(record.values[0], record, _WORDS) for record in records]] for records in sentences)
    return cells_to_predict(part, data, [words], keep, lists=True)


def _columns(data: ReadingConfig) -> tuple[Column, Column]:
    return Column(data, "text_column", *WORD_COLUMNS), Column(data, "label_column", *TAG_COLUMNS)


def _is_conll(file: File, data: ReadingConfig, may_be_prose: bool = False) -> bool:
    """A .tsv is a table if it has a column for the sentence, or neither a column of tags nor empty lines."""
    if file.suffix in TABLE_SUFFIXES - {".tsv"}:
        return False
    if file.suffix == ".tsv":
        header = next((line for _, line in file.lines()), "").split("\t")
        if data.sentence_column in header or (any(map(_SENTENCE_COLUMN.fullmatch, header)) and "O" not in header):
            return False
        if looks_like_conll(file):
            return True
    table, _ = open_columns(file, data, *(columns := _columns(data)))
    if table is None:
        return not may_be_prose or file.suffix in TAGGED_SUFFIXES or looks_like_conll(file)
    is_named = table.has_header and columns[0].found_in(table) and not columns[0].names[0].isdecimal()
    return file.suffix == ".tsv" and not is_named and (has_empty_lines(file) or _is_tagged_word(table.columns))


def _is_tagged_word(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and (cells[-1] == "O" or (cells[-1][1:2] == "-" and " " not in cells[-1]))


def _sentence_column(table: Table, data: ReadingConfig) -> str | None:
    if data.sentence_column and table.sources_of(data.sentence_column):
        return data.sentence_column
    return next((name for name in table.columns if _SENTENCE_COLUMN.fullmatch(name.strip())), None)


def _has_a_word_a_row(table: Table, wanted: Mapping[str, str]) -> bool:
    """Returns whether the last of `wanted` has no list, and nothing with a space, in any of the first rows."""
    cells = [record.values[-1] for record in islice(table.records(wanted), _ROWS_TO_TELL)]
    return bool(cells[1:]) and not any(isinstance(cell, list) or _SEVERAL.search(str(cell)[:1000]) for cell in cells)


def _by_sentence(records: Iterator[Record], width: int, has_column: bool) -> Iterator[list[Record]]:
    """A sentence ends at an empty row or line, or where the cell after the first `width` has a new value."""
    sentence: list[Record] = []
    name = None
    for record in records:
        own = spell(record.values[width]) if has_column else ""
        is_blank = not any(map(spell, record.values[:width])) and (width > 1 or not own)
        has_gap = bool(sentence) and not has_column and record.number > sentence[-1].number + 1
        if sentence and (is_blank or has_gap or (own and own != name)):
            yield sentence
            sentence = []
        name = own or name
        sentence += [] if is_blank else [record]
    if sentence:
        yield sentence


def _items(record: Record, index: int, key: str) -> list[Any]:
    """Takes a list, or a text with blanks between its items."""
    value = record.values[index]
    check_length(len(value) if isinstance(value, str | list) else 0, record.place)
    items = as_list(value, quoted=key == _WORDS)
    return as_text(value, record, key).split() if items is None else items
