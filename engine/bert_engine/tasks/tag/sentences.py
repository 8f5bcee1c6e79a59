"""Sentences of words with their tags, from CoNLL files and from tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.cells import Column, as_list, as_text, open_columns, require_table
from bert_engine.data.examples.labels import Labeller, Tally, named, spell
from bert_engine.data.examples.unlabelled import cells_to_predict
from bert_engine.data.files import File, Part, Record, Table
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Row
from bert_engine.tasks.tag.conll import looks_like_conll, read_conll

_CONLL_SUFFIXES = (".conll", ".bio", ".iob")


class Sentences:
    def __init__(self, data: ReadingConfig, labeller: Labeller) -> None:
        self._data, self._labeller = data, labeller
        self._words = Column(data, "text_column", "tokens", "words", "text")
        self._tags = Column(data, "label_column", "ner_tags", "tags", "labels", "label")
        self.class_names: Sequence[str] | None = None

    def tagged(self, part: Part, tags: Tally) -> Iterator[tuple[list[str], list[int]]]:
        """The words of each sentence, and the codes of their tags."""
        if isinstance(part, File) and self._may_be_conll(part):
            for words in read_conll(part, self._data.quoting):
                places = [f"{part.name}, line {word.line}" for word in words]
                codes = [_code(tags, spell(w.tag), w.text, place) for w, place in zip(words, places, strict=True)]
                yield [word.text for word in words], codes
            return
        found, wanted = open_columns(part, self._data, self._words, self._tags)
        yield from self._records(require_table(found, part), wanted, tags)

    def to_predict(self, part: Part, keep: Sequence[str]) -> Iterator[Row]:
        """Each row is one text, or one list of words."""
        if isinstance(part, File) and self._may_be_conll(part) and _has_a_word_a_line(part) and not keep:
            return ([[word.text for word in words]] for words in read_conll(part, self._data.quoting))
        return cells_to_predict(part, self._data, [self._words], keep, lists=True)

    def _may_be_conll(self, file: File) -> bool:
        """A .tsv is a table only if it has a header."""
        table, _ = open_columns(file, self._data, self._words, self._tags)
        if table is None or file.suffix != ".tsv":
            return table is None
        return self._words.found_in(table) is None or _is_tagged_word(table.columns)

    def _records(self, table: Table, wanted: dict[str, str], tags: Tally) -> Iterator[tuple[list[str], list[int]]]:
        class_names = self._labeller.class_names(table, wanted[self._tags.key])
        self.class_names = self.class_names or class_names
        for record in table.records(wanted):
            words, names = (self._items(record, index, key) for index, key in enumerate(wanted))
            place = record.place
            if len(words) != len(names):
                raise UserError(f"{place}: there are {len(words)} words and {len(names)} tags; give each word one tag")
            words = [as_text(word, record, self._words.key) for word in words]
            yield (
                words,
                [_code(tags, named(n, class_names, place), w, place) for w, n in zip(words, names, strict=True)],
            )

    def _items(self, record: Record, index: int, key: str) -> list[Any]:
        """A list, or a text with blanks between its items."""
        value = record.values[index]
        items = as_list(value, quoted=key == self._words.key)
        return as_text(value, record, key).split() if items is None else items


def _has_a_word_a_line(file: File) -> bool:
    return file.suffix in _CONLL_SUFFIXES or looks_like_conll(file)


def _is_tagged_word(cells: Sequence[str]) -> bool:
    """A line such as "text O" is no header."""
    return len(cells) > 1 and (cells[-1] == "O" or cells[-1][1:2] == "-")


def _code(tags: Tally, tag: str, word: str, place: str) -> int:
    if not tag:
        raise UserError(
            f"{place}: {word!r:.60} has no tag; give every word one, which is O outside an entity. In a CoNLL file it "
            "follows the word, after a space or a tab"
        )
    return tags.code(tag, place)
