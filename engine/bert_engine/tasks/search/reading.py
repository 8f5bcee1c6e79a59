"""One pass over the files of a search task, from their rows to the examples of one or more data sets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bert_engine.data.examples.chunks import chunked
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.reading import Reader, text_key
from bert_engine.data.files import Part, Qrels
from bert_engine.data.search.columns import find_columns
from bert_engine.data.search.corpus import JudgedCorpus
from bert_engine.data.search.rows import QueryRow, Signal, TableRows, rows_of_corpus
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Task, name_parts
from bert_engine.tasks.search.config import SetConfig
from bert_engine.tasks.search.sets import DataSet
from bert_engine.tasks.search.teacher import load_teacher, teacher_scores

# Takes rows, and the numbers of the texts that were seen so far, by their tokens.
Tokenize = Callable[[Sequence[QueryRow], dict[bytes, int]], Examples]
_WITH_A_TEACHER = {Signal.POSITIVES: Signal.TAUGHT, Signal.LABELLED: Signal.BOTH}


@dataclass
class SetReader:
    task: Task[Any]
    tokenize: Tokenize
    trains: bool
    takes_prompts: bool
    prompts: set[str | None] = field(default_factory=set)  # those of the rows
    queries: set[int] = field(default_factory=set)  # their `text_key`s
    _numbers: dict[bytes, int] = field(default_factory=dict)
    _teacher: Any = None

    def read(self, parts: Sequence[Part], own: SetConfig) -> list[DataSet]:
        """Returns one set for each kind of rows that `parts` have."""
        task, by_signal = self.task, dict[Signal, list[DataSet]]()
        changes = own.model_dump(exclude_none=True, exclude={"loss", "negative_columns"})
        reader = Reader(task.data.model_copy(update=changes), task.report, self.trains)
        negatives = task.config.negative_columns if own.negative_columns is None else own.negative_columns
        if all(isinstance(part, Qrels) for part in parts) and (
            idle := own.model_dump(exclude_none=True, exclude={"loss"})
        ):
            raise UserError(f"task.sets: {min(idle)} has no effect on the corpus of {name_parts(parts)}; leave it out")
        for part in parts:
            if found := self._read_part(part, reader, negatives):
                by_signal.setdefault(found.signal, []).append(found)
        reader.finish()
        if not by_signal:
            raise UserError(f"{name_parts(parts)} holds no examples; name a file with some")
        sets = []
        for first, *others in by_signal.values():
            name = first.name + f" and {len(others):,} more" * bool(others)
            examples = Examples.join([one.examples for one in (first, *others)])
            task.report_cuts(name, int(examples.pop("cut").values.sum()))
            sets.append(first._replace(name=name, examples=examples).narrowed())
        return sets

    def _read_part(self, part: Part, reader: Reader, negatives: Sequence[str] | None) -> DataSet | None:
        table = None
        if isinstance(part, Qrels):
            chunks = list(self._chunks(rows_of_corpus(JudgedCorpus(part, self.task.report))))
        else:
            table = TableRows(find_columns(part, reader.data, negatives, self.trains, self.takes_prompts), reader)
            chunks = list(self._chunks(table))
        if not chunks:
            return None
        signal = (table and table.signal) or Signal.POSITIVES
        if self._teacher and signal not in _WITH_A_TEACHER:
            raise UserError(f"{part.name} has {signal.value} already; leave task.teacher out, or those columns")
        signal = _WITH_A_TEACHER[signal] if self._teacher else signal
        return DataSet(part.name, Examples.join(chunks), signal, table.target_columns if table else ())

    def _chunks(self, rows: Iterable[QueryRow]) -> Iterator[Examples]:
        config = self.task.config
        # A run's validation file keeps all its negatives, or a run with fewer would seem the better.
        most = config.negatives if self.trains or not self.task.trains else None
        for chunk in chunked(rows):
            own = [row.with_negatives(most) for row in chunk] if most else chunk
            counts = np.array([len(row.documents) for row in own])
            examples = self.tokenize(own, self._numbers)
            examples["labels"] = Ragged.of([row.labels for row in own], np.float32)
            examples["scores"] = Ragged.of([row.scores for row in own], np.float32)
            if self.trains and config.teacher:
                self._teacher = self._teacher or load_teacher(self.task, config.teacher)
                examples["scores"] = Ragged.cut(teacher_scores(self._teacher, own), counts)
            if self.task.data.group_column:
                examples["groups"] = Ragged.of([row.groups for row in own], np.int64)
            self.prompts.update(row.prompt for row in own)
            self.queries.update(text_key(row.query) for row in own)
            yield examples
