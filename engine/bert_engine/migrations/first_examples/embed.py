"""The examples of `embed`, as release 2 read them: an anchor, one positive, and the negatives that it knew by name."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bert_engine.data.examples.cells import require_table
from bert_engine.data.examples.chunks import chunked
from bert_engine.data.examples.examples import Examples, Ragged, runs
from bert_engine.data.files import Part
from bert_engine.migrations.first_examples.cells import as_list, as_text, open_columns

TASK_KEYS = ("negative_columns", "scale", "matryoshka", "query_prompt", "document_prompt", "prompt_name")

_COLUMNS = {
    "text_column": ("anchor", "query", "question", "text"),
    "pair_column": ("positive", "document", "passage", "answer", "pair"),
}
_NEGATIVE_COLUMN = re.compile(r"(hard_)?negatives?(_?[0-9]+)?", re.IGNORECASE)


def read(task: Any, parts: Sequence[Part], trains: bool) -> list[Examples]:
    numbers: dict[bytes, int] = {}
    rows = (row for part in parts for row in _rows(task, part, trains))
    return [_examples(task, chunk, numbers) for chunk in chunked(rows)]


def classes(task: Any, examples: Examples) -> Ragged:
    return Ragged.cut(np.zeros(examples.count, np.int32))


def _rows(task: Any, part: Part, trains: bool) -> Iterator[list[str]]:
    found, wanted = open_columns(part, task.data, **_COLUMNS)
    table, given = require_table(found, part), task.config.negative_columns
    if given is None:
        given = [name for name in table.columns if _NEGATIVE_COLUMN.fullmatch(name.strip())]
    wanted |= {f"task.negative_columns[{at}]": name for at, name in enumerate(given) if trains or name in table.columns}
    for anchor, positive, *cells in (record.values for record in table.records(wanted, optional=wanted)):
        lists = [[cell] if (several := as_list(cell, quoted=True)) is None else several for cell in cells]
        texts = list(map(as_text, [anchor, positive, *(one for some in lists for one in some)]))
        if texts[0].strip() and texts[1].strip():
            yield [text for text in texts if text.strip()]


def _examples(task: Any, rows: Sequence[Sequence[str]], numbers: dict[bytes, int]) -> Examples:
    framer, recipe, prompts = task.framer, task.recipe, list(task.prompts.of_role.values())
    counts, texts = np.array([len(row) for row in rows]), [text for row in rows for text in row]
    roles, has_one_prompt = np.minimum(runs(0, counts), 1), len(set(prompts)) == 1
    prompted = [prompts[role] + text for role, text in zip(roles.tolist(), texts, strict=True)]
    if recipe.encoder.get("do_lower_case"):
        prompted, prompts = [text.lower() for text in prompted], [prompt.lower() for prompt in prompts]
    sequences = framer.frame(framer.encode_start(prompted))
    if not recipe.pools_prompt:
        skipped = (framer.lead + framer.encode(prompts).lengths) * np.array(list(map(bool, prompts)))
        sequences["skipped"] = Ragged.cut(np.minimum(skipped[roles], sequences["lengths"].values - 1))
    bare = sequences["ids"] if has_one_prompt else framer.encode(texts)
    identities = [numbers.setdefault(bare[row].tobytes(), len(numbers)) for row in range(len(bare))]
    sequences["texts"] = Ragged.cut(np.array(identities, np.int64))
    return Examples({name: column.grouped(counts) for name, column in sequences.items()})
