"""The examples of `classify`, as release 2 read them."""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from bert_engine.data.examples.cells import require_table
from bert_engine.data.examples.chunks import chunked
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.labels import as_number, spell
from bert_engine.data.files import Part
from bert_engine.migrations.first_examples.cells import as_list, as_text, label_ids, meaning, named, open_columns

TASK_KEYS = ("kind", "labels", "separator", "threshold")


def read(task: Any, parts: Sequence[Part], trains: bool) -> list[Examples]:
    rows, kind, labels = list(_rows(task.data, parts)), task.source.problem_type, task.source.labels
    cells = dict.fromkeys(row[-1] for row in rows)
    targets: dict[str, list[Any]]
    if kind == "regression":
        targets = {cell: [float(number)] for cell in cells if (number := as_number(cell)) is not None}
    else:
        known = (task.config.labels or ()) if trains else labels
        split = _split(cells, task.config.separator, known) if "multi" in kind else [[cell] for cell in cells]
        ids = label_ids({name for names in split for name in names}, labels, task.config.labels)
        targets = {cell: sorted({ids[name] for name in names}) for cell, names in zip(cells, split, strict=True)}
    return [
        Examples(
            _framed(task.framer, list(zip(*chunk, strict=True))[:-1]),
            targets=Ragged.of([targets[row[-1]] for row in chunk], np.float32 if kind == "regression" else np.int32),
        )
        for chunk in chunked(rows)
    ]


def classes(task: Any, examples: Examples) -> Ragged:
    is_number = task.source.problem_type == "regression"
    return Ragged.cut(np.zeros(examples.count, np.int32)) if is_number else examples["targets"]


def _framed(framer: Any, columns: list[tuple[str, ...]]) -> Examples:
    """Which text of a pair counted as the longer, and kept the odd token, depended on where each had been cut."""

    def cut(text: str, size: int = 32 * framer.limit) -> str:
        part = text[-size:] if framer.tokenizer.truncation_side == "left" else text[:size]
        return part if size >= len(text) or len(framer.tokenizer.ids(part)) > 2 * framer.limit else cut(text, 4 * size)

    return framer.frame(*(framer.encode(list(map(cut, column))) for column in columns))


def _rows(data: Any, parts: Sequence[Part]) -> Iterator[list[str]]:
    pair = {"pair_column": ()} if data.pair_column else {}
    for part in parts:
        found, wanted = open_columns(part, data, text_column=["text"], **pair, label_column=["label", "labels"])
        table = require_table(found, part)
        names = table.class_names(wanted["data.label_column"])
        for *texts, label in (record.values for record in table.records(wanted)):
            cell = json.dumps([named(one, names) for one in label]) if isinstance(label, list) else named(label, names)
            yield [*map(as_text, texts), cell]


def _is_list(cell: str) -> bool:
    items = as_list(cell)
    return items is not None and (len(items) != 1 or cell[1] in "\"'" or as_number(spell(items[0])) is not None)


def _split(cells: Collection[str], separator: str | None, known: Sequence[str]) -> list[list[str]]:
    lists = {cell: as_list(cell) or [] for cell in cells if _is_list(cell)}
    whole = set(label_ids(cells, known, None))
    texts = [cell for cell in cells if cell not in lists and cell not in whole]
    separator = separator or next((sign for sign in "|;," if any(sign in cell for cell in texts)), "|")
    split = [lists[cell] if cell in lists else [cell] if cell in whole else cell.split(separator) for cell in cells]
    rows = [[name for name in map(spell, names) if name] for names in split]
    if len({len(row) for row in rows}) == 1 and len(rows[0]) > 1 and all(meaning(n) in (0, 1) for r in rows for n in r):
        return [[str(index) for index, name in enumerate(row) if as_number(name)] for row in rows]
    return rows
