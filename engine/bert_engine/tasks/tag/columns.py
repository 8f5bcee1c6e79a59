"""Finds which column of a CoNLL file has the words and which the tags, from the whole file."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.cells import Column
from bert_engine.data.examples.reading import Reader
from bert_engine.data.files import File, name_some
from bert_engine.data.files.records import fold
from bert_engine.support.errors import UserError
from bert_engine.tasks.tag.conll import NUMBER, TAG, Block, read_blocks

WORD_COLUMNS = ("tokens", "words", "text", "token", "word")
TAG_COLUMNS = ("ner_tags", "tags", "labels", "label", "ner_tag", "tag", "ner")
_CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_DECLARED = re.compile(r"#\s*global\.columns\s*=(.*)")
_LANGUAGE = re.compile(r"[a-z]{2,3}(-[a-z]+)*:(?!//)")  # as WikiANN has before each word
_PHRASES = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP", "NC", "VC", "PC"}


class Word(NamedTuple):
    line: int
    text: str
    tag: str


class ConllFile:
    """Columns go by their number, from 1, or by the names that a header or CoNLL-U gives them."""

    def __init__(self, file: File, data: ReadingConfig) -> None:
        self._file, self._data = file, data
        self._keys = Column(data, "text_column", *WORD_COLUMNS), Column(data, "label_column", *TAG_COLUMNS)
        self._header = self._find_header()
        cells: dict[int, list[Counter[str]]] = {}
        varying: set[int] = set()  # within a sentence, unlike a document's name
        for _, rows in self._blocks():
            counters = cells.setdefault(len(rows[0]), [Counter() for _ in rows[0]])
            for index, (counter, column) in enumerate(zip(counters, zip(*rows, strict=True), strict=True)):
                counter.update(column)
                varying |= {index} if column.count(column[0]) < len(column) else set()
        self._cells: list[Counter[str]] = max(
            cells.values(), key=lambda some: (len(some) > 1, some[0].total()), default=[Counter()]
        )
        self._numbered = len(self._cells) > 2 and "1" in self._cells[0] and self._are_numbers(0)
        self._names = self._header or self._own_names()
        plain = [at for at in range(len(self._cells)) if not self._are_numbers(at) and not self._are_tags(at)]
        usual = next((at for at in plain if at in varying), plain[0] if plain else 0) if self._cells[2:] else 0
        usual = 1 if len(self._cells) == 2 and plain == [1] and self._are_tags(0) else usual
        self._words = self._named(self._keys[0], usual)
        self._has_language = bool(self._cells[self._words]) and all(map(_LANGUAGE.match, self._cells[self._words]))

    def words(self) -> Iterator[list[str]]:
        return ([word.text for word in sentence] for sentence in self._sentences(None, None))

    def tagged(self, reader: Reader, entities: bool) -> Iterator[list[Word]]:
        tags = self._named(self._keys[1], -1)
        tags = self._find_tags(entities) if tags < 0 else tags
        used = {self._words: self._keys[0].key, tags: self._keys[1].key}
        unused = [self._title(at) for at in range(len(self._cells)) if at not in used]
        reader.describe_columns(self._file.name, [f"{self._title(at)} ({key})" for at, key in used.items()], unused)
        if self._has_language:
            example = next(iter(self._cells[self._words]))
            reader.report(
                f"{self._file.name}: each word begins with its language, as {example!r:.40}; that is taken off"
            )
        return self._sentences(tags, reader)

    def _blocks(self, width: int | None = None) -> Iterator[Block]:
        for index, (numbers, rows) in enumerate(read_blocks(self._file, self._data.quoting, width)):
            skip = int(not index and bool(self._header))
            if rows[skip:]:
                yield Block(numbers[skip:], rows[skip:])

    def _sentences(self, tags: int | None, reader: Reader | None) -> Iterator[list[Word]]:
        width = len(self._cells)
        for numbers, rows in self._blocks(width):
            if len(rows[0]) != width and (self._words or tags not in (None, width - 1)):
                raise UserError(
                    f"{self._file.name}, line {numbers[0]}: there are {len(rows[0])} columns, where most lines have "
                    f"{width}; give every line the same"
                )
            sentence = []
            for number, row in zip(numbers, rows, strict=True):
                if self._numbered and not row[0].isdecimal():
                    if reader:
                        reader.leave_out(f"{self._file.name}, line {number}", "it is a range of words or an empty node")
                    continue
                word = row[self._words].partition(":")[2] if self._has_language else row[self._words]
                tag = "" if tags is None or not row[1:] else row[tags if len(row) == width else -1]
                sentence.append(Word(number, word, tag))
            yield sentence

    def _find_header(self) -> Sequence[str]:
        first = next(read_blocks(self._file, self._data.quoting), None)
        names = list(map(fold, first.rows[0])) if first else []
        known = [
            {*map(fold, key.names), *usual} for key, usual in zip(self._keys, (WORD_COLUMNS, TAG_COLUMNS), strict=True)
        ]
        is_header = all(any(name in some and not name.isdecimal() for name in names) for some in known)
        return names if is_header and first and not any(map(TAG.fullmatch, first.rows[0])) else ()

    def _own_names(self) -> Sequence[str]:
        declared = next(filter(None, (_DECLARED.match(line) for _, line in islice(self._file.lines(), 3))), None)
        names = declared[1].casefold().split() if declared else _CONLL_U if self._numbered else ()
        return names if len(names) == len(self._cells) else ()

    def _named(self, key: Column, usual: int) -> int:
        """A usual name of a table's column, as a run may have stored it, means the usual column here too."""
        for name in map(fold, key.names):
            if name in self._names:
                return self._names.index(name)
            if name.isdecimal() and 0 < int(name) <= len(self._cells):
                return int(name) - 1
        if fold(key.names[0]) in (*WORD_COLUMNS, *TAG_COLUMNS):
            return usual
        raise UserError(
            f"{self._file.name} has no column {key.names[0]!r:.60}; set {key.key} to one of "
            f"{self._describe(range(len(self._cells)))}"
        )

    def _find_tags(self, entities: bool) -> int:
        others = [at for at in range(len(self._cells)) if at != self._words]
        filled = [at for at in others if len(self._cells[at]) > 1 and not (self._cells[2:] and self._are_numbers(at))]
        schemes = [at for at in others if self._are_tags(at)] if entities else []
        used = [at for at in schemes if self._cells[at].keys() != {"O"}]
        # CoNLL-2003 has its phrases in the same scheme as its entities.
        named = [at for at in used if not {tag[2:] for tag in self._cells[at] if tag != "O"} <= _PHRASES]
        choices = named or used or schemes[-1:] or filled or others[-1:] or [0]
        if choices[1:]:
            also = ", with task.entities=false for tags such as parts of speech" * (entities and not schemes)
            raise UserError(
                f"{self._file.name}: several columns may hold the tags; set data.label_column to one of "
                f"{self._describe(choices)}{also}"
            )
        return choices[0]

    def _are_numbers(self, column: int) -> bool:
        return all(map(NUMBER.fullmatch, self._cells[column]))

    def _are_tags(self, column: int) -> bool:
        cells = self._cells[column]
        return 2 * sum(count for cell, count in cells.items() if TAG.fullmatch(cell)) > cells.total()

    def _title(self, column: int) -> str:
        return f"{column + 1} or {self._names[column]:.40}" if column < len(self._names) else str(column + 1)

    def _describe(self, columns: Sequence[int]) -> str:
        samples = ([f"{cell:.20}" for cell, _ in self._cells[at].most_common(3)] for at in columns)
        return name_some(
            [f"{self._title(at)} ({', '.join(some)})" for at, some in zip(columns, samples, strict=True)], 12
        )
