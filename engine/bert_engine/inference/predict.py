"""`bert-engine predict`: one result for each row of a file of any size."""

import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from bert_engine.config.files import parse_overrides
from bert_engine.data.examples.cells import in_chunks
from bert_engine.data.examples.examples import Examples
from bert_engine.data.files import File, Part, name_some, open_table
from bert_engine.data.files.records import fold
from bert_engine.data.inputs import find_to_score
from bert_engine.inference.model import Model
from bert_engine.support.ahead import map_ahead
from bert_engine.support.atomic import replacing, writing
from bert_engine.support.errors import UserError, say
from bert_engine.tasks.answers import as_dicts
from bert_engine.tasks.base import Row, Task, name_parts

Chunk = tuple[Sequence[Row], Examples, Tensor]

_STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".npz", ".pt", ".gz", ".bz2", ".xz", ".zst", ".zip")


def predict(name: str, file: str, output: Path, overrides: Sequence[str] = ()) -> None:
    model = Model(name, changes := parse_overrides(overrides))
    if model.task.head == "masked_lm":
        raise UserError(
            f"{name} is a masked language model: `bert-engine fill-mask` shows its guesses, and task.name=embed gives "
            "the mean of its states"
        )
    source = find_to_score(file, model.task.data, [output])
    if source.passed_over:
        say(f"Not read: {name_some(source.passed_over)}")
    _check_output(output, source.parts)
    if model.task.data.text_column != "text" and "data.text_column" not in changes:
        model.task = _with_plain_column(model.task, source.parts[0])
    if output.suffix.lower() == ".npy" and not hasattr(model.task, "arrays"):
        raise UserError(f"--output {output}: only embeddings go into a .npy file; name a .jsonl file")
    say(f"Wrote {write_predictions(model, source.parts, output):,} results to {output}")


def write_predictions(model: Model, parts: Sequence[Part], output: Path) -> int:
    """Returns the number of rows. A thread tokenizes the next chunks meanwhile."""
    task, write, cut = model.task, _write_array if output.suffix.lower() == ".npy" else _write_lines, []

    def scored(rows: Sequence[Row], examples: Examples) -> Chunk:
        cut.append(examples["cut"].values.sum())
        return rows, examples, model.outputs(examples).cpu()

    chunks = in_chunks(row for part in parts for row in task.rows_to_predict(part))
    with _opened(output) as file, map_ahead(lambda rows: (rows, task.prepare(rows)), chunks, 1, 2) as prepared:
        count = write(model, itertools.starmap(scored, prepared), file)
    task.report_cuts(name_parts(parts), sum(cut))
    return count


def _write_lines(model: Model, chunks: Iterable[Chunk], file: IO[bytes]) -> int:
    count = 0
    for chunk in chunks:
        for answer in as_dicts(model.task.answers(*chunk)):
            file.write(json.dumps(answer).encode() + b"\n")
        count += len(chunk[0])
    return count


def _write_array(model: Model, chunks: Iterable[Chunk], file: IO[bytes]) -> int:
    """The header is written again at the end. numpy pads it, so that any number of rows takes the same room."""
    task: Any = model.task
    width = task.arrays(model.outputs(task.prepare([[""]]))).shape[1]
    header, count = {"descr": "<f4", "fortran_order": False}, 0
    np.lib.format.write_array_header_1_0(file, header | {"shape": (0, width)})
    for rows, _, outputs in chunks:
        file.write(task.arrays(outputs).contiguous().numpy().data)
        count += len(rows)
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header | {"shape": (count, width)})
    return count


@contextmanager
def _opened(output: Path) -> Iterator[IO[bytes]]:
    """A file appears whole or not at all. A pipe is written as it is."""
    if str(output) in _STANDARD_OUTPUT:  # It may be a file that the shell appends to, which must not be replaced.
        with writing(output):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    if output.exists() and not output.is_file():
        with writing(output), output.open("wb") as file:
            yield file
        return
    with replacing(output.resolve()) as draft, draft.open("wb") as file:
        yield file


def _check_output(output: Path, parts: Sequence[Part]) -> None:
    if output.is_dir():
        raise UserError(f"--output must name a file; {output} is a folder")
    if output.exists() and any(isinstance(part, File) and part.path.samefile(output) for part in parts):
        raise UserError(f"--output {output} is the file that is read; name another")
    if output.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"--output {output}: the results are JSON Lines, or .npy for embeddings; name such a file")


def _with_plain_column(task: Task[Any], part: Part) -> Task[Any]:
    """New texts often come under `text`, whatever the run's data called them."""
    names = {"run": task.data.text_column, "plain": "text"}
    table = open_table(part, names, task.data.dialect)
    columns = set(map(fold, table.columns)) if table else set()
    if fold(names["run"]) in columns or "text" not in columns or fold(task.data.pair_column or "") == "text":
        return task
    say(f"{part.name} has no column {names['run']!r}, so the texts are those of 'text'")
    return replace(task, data=task.data.model_copy(update={"text_column": "text"}))
