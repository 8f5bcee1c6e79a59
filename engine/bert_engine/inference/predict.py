"""`bert-engine predict`: one result for each row of a file of any size."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from bert_engine.config.files import parse_overrides
from bert_engine.config.run import RunConfig
from bert_engine.data.examples.cells import in_chunks
from bert_engine.data.examples.examples import Examples
from bert_engine.data.files import File, Part, find_source, name_some, open_table
from bert_engine.data.files.records import fold
from bert_engine.inference.finding import Opened
from bert_engine.inference.predictor import Inference, say
from bert_engine.support.ahead import map_ahead
from bert_engine.support.atomic import replacing, writing
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Row

Chunk = tuple[Sequence[Row], Examples, Tensor]

_STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".npz", ".pt", ".gz", ".bz2", ".xz", ".zst", ".zip")


def predict(model: str, file: str, output: Path, overrides: Sequence[str] = ()) -> None:
    changes, opened = parse_overrides(overrides), Opened.find(model)
    if opened.task(changes) == "masked_lm":
        raise UserError(
            f"{model} is a masked language model: `bert-engine fill-mask` shows its guesses, and task.name=embed gives "
            "the mean of its states"
        )
    config, source = opened.config(file, changes), find_source(file, "FILE", "test", [output])
    if source.passed_over:
        say(f"Not read: {name_some(source.passed_over)}")
    _check_output(output, source.parts)
    if config.data.text_column != "text" and "data.text_column" not in changes:
        config = _with_plain_column(config, source.parts[0])
    inference = Inference(opened, config)
    if output.suffix.lower() == ".npy" and not inference.problem.gives_arrays:
        raise UserError(f"--output {output}: only embeddings go into a .npy file; name a .jsonl file")
    rows = write_predictions(inference, source.parts, output)
    inference.problem.report_cuts(source.parts)
    say(f"Wrote {rows:,} results to {output}")


def write_predictions(inference: Inference, parts: Sequence[Part], output: Path) -> int:
    """Returns the number of rows. A thread tokenizes the next chunks meanwhile."""
    problem, write = inference.problem, _write_array if output.suffix.lower() == ".npy" else _write_lines
    chunks = in_chunks(row for part in parts for row in problem.rows_to_predict(part))
    with _opened(output) as file, map_ahead(lambda rows: (rows, problem.prepare(rows)), chunks, 1, 2) as prepared:
        return write(inference, ((rows, found, inference.outputs(found).cpu()) for rows, found in prepared), file)


def _write_lines(inference: Inference, chunks: Iterable[Chunk], file: IO[bytes]) -> int:
    count = 0
    for chunk in chunks:
        for answer in inference.problem.answers(*chunk):
            file.write(json.dumps(answer).encode() + b"\n")
        count += len(chunk[0])
    return count


def _write_array(inference: Inference, chunks: Iterable[Chunk], file: IO[bytes]) -> int:
    """The header is written again at the end. numpy pads it, so that any number of rows takes the same room."""
    problem = inference.problem
    width = problem.arrays(inference.outputs(Examples(problem.prepare([[""]])))).shape[1]
    header, count = {"descr": "<f4", "fortran_order": False}, 0
    np.lib.format.write_array_header_1_0(file, header | {"shape": (0, width)})
    for rows, _, outputs in chunks:
        file.write(problem.arrays(outputs).contiguous().numpy().data)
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


def _with_plain_column(config: RunConfig, part: Part) -> RunConfig:
    """New texts often come under `text`, whatever the run's data called them."""
    names = {"run": config.data.text_column, "plain": "text"}
    table = open_table(part, names, config.data.quoting)
    columns = set(map(fold, table.columns)) if table else set()
    if fold(names["run"]) in columns or "text" not in columns or fold(config.data.pair_column or "") == "text":
        return config
    say(f"{part.name} has no column {names['run']!r}, so the texts are those of 'text'")
    return config.updated({"data.text_column": "text"})
