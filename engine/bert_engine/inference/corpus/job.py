"""Scores files into one output, or into a folder with a file for each."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from xopen import xopen

from bert_engine.data.files import Part
from bert_engine.data.fingerprints import digest
from bert_engine.inference.corpus.formats import COMPRESSIONS, writer_for
from bert_engine.inference.corpus.ledger import Ledger
from bert_engine.inference.corpus.paths import check_outputs, find_parts, outputs_in
from bert_engine.inference.corpus.writers import ArrayWriter, Writer
from bert_engine.inference.inputs import Input, task_for
from bert_engine.inference.loading import FILE_KEYS
from bert_engine.inference.model import Model
from bert_engine.inference.pipeline import Chunk, Scored, in_chunks, or_raise, score_chunks
from bert_engine.inference.stored_keys import keys_of
from bert_engine.runtime.distributed.world import join_world
from bert_engine.support.atomic import WriteError, replacing, writing
from bert_engine.support.disk import signature
from bert_engine.support.errors import UserError, say
from bert_engine.support.progress import Screen, progress
from bert_engine.tasks.answers import Answers, with_kept
from bert_engine.tasks.base import name_parts

_STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")


@dataclass(eq=False)
class Output:
    path: Path
    parts: Sequence[Part]
    writer: Writer = field(init=False)
    source: list[int] = field(default_factory=list)  # the signature of its one input, in a folder


class Encoded(NamedTuple):
    content: Any
    rows: int
    cut: int  # texts that lost tokens


def predict_files(model: Model, entries: Sequence[str], output: str) -> None:
    """Under torchrun the processes share out the files of a folder. A single output is the first one's alone."""
    name, path, in_folder = model.found.name, Path(os.path.expanduser(output)), output.endswith(("/", os.sep))
    if model.task.head == "masked_lm":
        raise UserError(
            f"{name} is a masked language model: `bert-engine fill-mask` shows its guesses, and task.name=embed gives "
            "the mean of its states"
        )
    parts, world = find_parts(entries, model.task.data, [path] if in_folder else []), join_world("cpu")
    paths = outputs_in(path, entries, parts) if in_folder else [path]
    check_outputs(paths, parts, model.found, model.config.data.tokenizer)
    if in_folder:
        ledger = Ledger(path, _describe_job(model))
        world.on_main(lambda: ledger.check(paths), patient=True)
        world.on_main(lambda: ledger.tidy(paths), patient=True)
        by_size = sorted(zip(paths, parts, strict=True), key=lambda pair: -pair[1].size)
        own = [
            Output(path, [part]) for path, part in sorted(by_size[world.rank :: world.size], key=lambda pair: pair[0])
        ]
        job = Job(model, ledger, show=world.is_main)
    else:
        _check_format(model, path)
        own, job = [Output(path, parts)] * world.is_main, Job(model, None, show=world.is_main)
    world.on_all(lambda: job.run(own), patient=True)  # torchrun would end all once one has left with an error.
    rows, done, failed = map(sum, zip(*world.gather((job.rows, job.done_before, job.failed)), strict=True))
    if world.is_main:
        say(f"Wrote {rows:,} results to {output}" + (f"; {done:,} of the files were done before" if done else ""))
    if failed:
        raise UserError(f"{failed:,} of the {len(parts):,} files failed, as said above; a rerun does only those")


class Job:
    """One process's share. With a ledger, a file that fails is named and the others are done."""

    def __init__(self, model: Model, ledger: Ledger | None, show: bool) -> None:
        self._model, self._ledger, self._show = model, ledger, show
        self._keep, self._screen = model.config.data.keep_columns, Screen(sys.stderr)
        self.rows = self.done_before = self.failed = 0

    def run(self, outputs: Sequence[Output]) -> None:
        model, ledger = self._model, self._ledger
        left = [one for one in outputs if not (ledger and ledger.is_done(Path(one.parts[0].name), one.path))]
        self.done_before = len(outputs) - len(left)
        if not left:
            return
        size = sum(part.size for output in left for part in output.parts)
        with progress("Scoring", size, self._show, screen=self._screen if self._show else None) as advance:
            results = score_chunks(model.predictor, model.lock, self._chunks(left, advance), self._encode)
            for output, group in itertools.groupby(results, lambda pair: pair[0]):
                try:
                    self._write(output, or_raise(group))
                except UserError as error:
                    if not ledger or isinstance(error, WriteError):
                        raise
                    name = output.parts[0].name
                    self._screen.say(f"bert-engine: {error}" if name in str(error) else f"bert-engine: {name}: {error}")
                    self.failed += 1

    def _chunks(self, outputs: Sequence[Output], advance: Callable[[int], None]) -> Iterator[tuple[Output, Chunk]]:
        """Each output ends in its error or in a mark, so that one without rows is written too."""
        model = self._model
        for output in outputs:
            try:
                output.source = signature(Path(output.parts[0].name)) if self._ledger else []
                inputs = [Input(part, task_for(model.task, part, model.given_keys)) for part in output.parts]
                output.writer = writer_for(output.path, inputs, self._keep)
                for part, task in inputs:
                    done = 0
                    for rows in in_chunks(task.rows_to_predict(part, self._keep), model.device):
                        yield output, (task, rows)
                        advance((position := max(part.position, done)) - done)
                        done = position
                yield output, None
            except UserError as error:
                yield output, error

    def _encode(self, output: Output, scored: Scored) -> Encoded:
        encoded = output.writer.encode(self._answers(output, scored))
        return Encoded(encoded, len(scored.rows), int(scored.examples["cut"].values.sum()))

    def _answers(self, output: Output, scored: Scored) -> Answers:
        task: Any = self._model.task
        if isinstance(output.writer, ArrayWriter):
            return {"embedding": task.arrays(scored.outputs).numpy()}
        return with_kept(task.answers(*scored), scored.rows, self._keep)

    def _write(self, output: Output, chunks: Iterator[Encoded]) -> None:
        rows = cut = 0
        first = list(itertools.islice(chunks, 1))  # An input that cannot be opened has no writer.
        with self._opened(output) as file, ExitStack() as stack:
            output.writer.begin(file, self._answers(output, self._example), stack)
            for chunk in itertools.chain(first, chunks):
                output.writer.write(file, chunk.content)
                rows, cut = rows + chunk.rows, cut + chunk.cut
        self.rows += rows
        self._model.task.report_cuts(name_parts(output.parts), cut)

    @cached_property
    def _example(self) -> Scored:
        """A row that shows which columns the results have."""
        task = self._model.task
        rows = [["a", "a", *[None] * len(self._keep)]]
        return Scored(rows, examples := task.prepare(rows), self._model.outputs(examples).cpu())

    @contextmanager
    def _opened(self, output: Output) -> Iterator[IO[bytes]]:
        """A file appears whole or not at all. A pipe is written as it is."""
        path = output.path
        if str(path) in _STANDARD_OUTPUT:  # It may be a file that the shell appends to, which must not be replaced.
            if sys.stdout is None:
                raise UserError("cannot write to the standard output, which is closed")
            yield sys.stdout.buffer  # The command ends quietly once the reader has gone, as with `| head`.
            sys.stdout.buffer.flush()
        elif path.exists() and not path.is_file():
            with writing(path), path.open("wb") as file:
                yield file
        else:
            with replacing(path.resolve(), tidy=not self._ledger) as draft:
                packing: Any = path.suffix.lower()[1:] if path.suffix.lower() in COMPRESSIONS else None
                with xopen(draft, "wb", format=packing, threads=0) if packing else draft.open("wb") as file:
                    yield file
                if self._ledger:
                    self._ledger.note(output.source, draft, path)


def _check_format(model: Model, output: Path) -> None:
    if isinstance(writer_for(output), ArrayWriter):
        if not hasattr(model.task, "arrays"):
            raise UserError(f"--output {output}: only embeddings go into a .npy file; name a .jsonl file")
        if model.config.data.keep_columns:
            raise UserError(f"--output {output}: a .npy file has no place for data.keep_columns; name a .parquet file")


def _describe_job(model: Model) -> dict[str, Any]:
    """Returns all that decides a file's results beside its content. Where the model lies does not."""
    task = model.task
    values = model.config.model_dump(mode="json") | {"data": task.data.model_dump(mode="json")}
    stored = keys_of(model.config.task.name, evaluating=False)
    names = (*stored, *task.unstored_prediction_keys, *FILE_KEYS, "data.keep_columns")
    keys = {name: values[section].get(key) for name in names for section, key in [name.split(".")]}
    identity = digest([signature(path) for path in model.found.files()], task.tokenizer.fingerprint)
    return {"the model": identity, **keys, "engine.precision": model.precision}
