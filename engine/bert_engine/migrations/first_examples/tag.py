"""The examples of `tag`, as release 2 read them: the word first and its tag last, in windows that do not overlap."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bert_engine.data.examples.chunks import chunked
from bert_engine.data.examples.examples import Examples, Ragged, offsets_of, runs
from bert_engine.data.examples.framing import Framer
from bert_engine.data.examples.labels import spell
from bert_engine.data.files import File, Part
from bert_engine.migrations.first_examples.cells import as_list, as_text, label_ids, named, open_columns

TASK_KEYS = ("labels", "entities")

_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?", re.IGNORECASE)
_COMMENT = re.compile(r"#[ \t]+[^ \t=]+([ \t]\w+)?[ \t]*=")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_COLUMNS = {"text_column": ("tokens", "words", "text"), "label_column": ("ner_tags", "tags", "labels", "label")}

Sentence = tuple[list[str], list[str]]


def read(task: Any, parts: Sequence[Part], trains: bool) -> list[Examples]:
    sentences = [sentence for part in parts for sentence in _sentences(task.data, part) if sentence[0]]
    names, tags = {tag for _, tags in sentences for tag in tags}, _tags_by_id(task.source.labels)
    ids = label_ids(names, task.source.labels, task.config.labels)
    ids |= {name: tags.index(tag) for name in names - ids.keys() if (tag := _parse(name)) in tags and tag}
    return [_windows(task.framer, chunk, ids) for chunk in chunked(sentences)]


def classes(task: Any, examples: Examples) -> Ragged:
    tags, targets = _tags_by_id(task.source.labels), examples["targets"]
    kinds = {kind: index for index, kind in enumerate(sorted({kind for _, kind in tags if kind}))}
    return Ragged.of([sorted({kinds[k] for one in targets[row] if (k := tags[one][1])}) for row in range(len(targets))])


def _parse(name: str) -> tuple[str, str] | None:
    if match := _TAG.fullmatch(name):
        return {"L": "E", "U": "S"}.get(match[1].upper(), match[1].upper()), match[2] or "entity"
    return ("O", "") if name in ("O", "o") else None


def _tags_by_id(labels: Sequence[str]) -> list[tuple[str, str]]:
    """The model's, and then those that only a validation file has."""
    own = [tag for tag in map(_parse, labels) if tag]
    own = own if len(own) == len(labels) else [("O", "") if name == "O" else ("S", name) for name in labels]
    return [*own, ("O", ""), *((role, kind) for kind in sorted({kind for _, kind in own if kind}) for role in "BIES")]


def _sentences(data: Any, part: Part) -> Iterator[Sentence]:
    table, wanted = open_columns(part, data, **_COLUMNS)
    if table and part.suffix == ".tsv":
        has_words = wanted["data.text_column"].strip().casefold() in {name.strip().casefold() for name in table.columns}
        last = table.columns[-1] if len(table.columns) > 1 else ""
        table = table if has_words and last != "O" and last[1:2] != "-" else None
    if table is None:
        assert isinstance(part, File)
        yield from _conll(part, data.quoting)
        return
    class_names = table.class_names(wanted["data.label_column"])
    for words, tags in (record.values for record in table.records(wanted)):
        yield list(map(as_text, _items(words, True))), [named(tag, class_names) for tag in _items(tags, False)]


def _items(value: Any, quoted: bool) -> list[Any]:
    items = as_list(value, quoted)
    return as_text(value).split() if items is None else items


def _conll(file: File, quoting: str) -> Iterator[Sentence]:
    lines: list[str] = []
    quoted = all(_is_quoted(line) for _, line in file.lines()) if quoting == "auto" else quoting == "double"
    for _, written in (*file.lines(), (0, "")):
        line = "\t".join(map(_unquoted, written.split("\t"))) if quoted else written
        if (fields := line.split()) and not line.lstrip().startswith("-DOCSTART-"):
            if lines or not (_COMMENT.match(line) or (fields[0] == "#" and fields[2:] and not _is_tag(fields[-1]))):
                lines.append(line)
        elif lines:
            rows = list(map(_fields, lines))
            if len(set(map(len, rows))) > 1:
                rows = [re.split(r" *\t[ \t]*", one.strip(" \t")) for one in lines]
            yield [row[0] for row in rows], [spell(row[-1]) for row in rows]
            lines = []


def _is_quoted(line: str) -> bool:
    cells = line.split("\t")
    found = [_QUOTED.fullmatch(cell) for cell in cells if '"' in cell]
    return all(match and (len(found) == len(cells) or re.search('[",;]', match[1])) for match in found)


def _unquoted(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _is_tag(field: str) -> bool:
    return _parse(field) is not None and (len(field) > 1 or field == "O")


def _fields(line: str) -> list[str]:
    fields = re.split(r"[ \t]+", line.strip(" \t"))
    return ["", *fields] if len(fields) == 1 and line[0] in " \t" and _is_tag(fields[0]) else fields


def _windows(framer: Framer, sentences: Sequence[Sequence[list[str]]], ids: dict[str, int]) -> Examples:
    targets, room = Ragged.of([[ids[tag] for tag in tags] for _, tags in sentences]), framer.room()
    words = framer.encode([f" {word}" if at else word for words, _ in sentences for at, word in enumerate(words)])
    lengths = np.minimum(words.lengths, room)
    words, by_sentence = Ragged.cut(words.values[runs(words.offsets[:-1], lengths)], lengths), targets.holding(lengths)
    split = Ragged.of([_split(by_sentence[row], room) for row in range(len(targets))], np.int64)
    texts = words.grouped(split.values)
    firsts = words.offsets[:-1] - np.repeat(texts.offsets[:-1], split.values) + framer.lead
    places = Ragged.cut(np.where(lengths, firsts, -1).astype(np.int32), split.values)
    opens = Ragged.cut(runs(0, split.lengths) == 0)
    return Examples(framer.frame(texts), places=places, opens=opens, targets=places.holding(targets.values))


def _split(lengths: np.ndarray, room: int) -> list[int]:
    offsets, counts, start = offsets_of(lengths), [], 0
    while start < len(lengths):
        left = offsets[-1] - offsets[start]
        aim = offsets[start] + left / max(1, -(-left // room))
        last_that_fits = np.searchsorted(offsets, offsets[start] + room, "right") - 1
        stop = last_that_fits if left <= room else min(np.searchsorted(offsets, aim), last_that_fits)
        counts.append(int(stop - start))
        start += counts[-1]
    return counts
