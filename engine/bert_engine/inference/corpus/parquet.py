"""Predictions as a Parquet file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np

from bert_engine.data.examples.chunks import chunked
from bert_engine.data.files import open_table
from bert_engine.data.files.tables import BINARY_SUFFIXES
from bert_engine.inference.corpus.writers import Writer
from bert_engine.inference.inputs import Input
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answer, Answers, ByName, Chosen, Plain

try:
    import pyarrow
    import pyarrow.parquet
except ImportError:
    raise UserError("writing Parquet needs pyarrow; run: pip install pyarrow") from None


class ParquetWriter(Writer):
    """A column that is copied through from `inputs` gets the narrowest type that holds all its cells."""

    def __init__(self, inputs: Sequence[Input], keep: Sequence[str]) -> None:
        self._kept_types = dict.fromkeys(keep, pyarrow.null())
        for one in inputs if keep else ():
            for name, kind in _types_in(one, keep):
                with _one_type(name):
                    self._kept_types[name] = _widened(self._kept_types[name], kind)

    def begin(self, file: IO[bytes], example: Answers, stack: ExitStack) -> None:
        schema = self.encode(example).schema
        texts = [field.name for field in schema if field.type == pyarrow.string()]  # Numbers seldom repeat.
        try:
            self._writer = stack.enter_context(pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=texts))
        except pyarrow.ArrowNotImplementedError as error:
            raise UserError(f"Parquet cannot hold one of data.keep_columns ({error}); write .jsonl") from None

    def encode(self, answers: Answers) -> Any:
        return pyarrow.table({name: self._array(column) for name, column in answers.items()})

    def write(self, file: IO[bytes], encoded: Any) -> None:
        self._writer.write_table(encoded)

    def _array(self, column: Answer) -> Any:
        if isinstance(column, Chosen):
            return pyarrow.array(column.names, pyarrow.string()).take(column.ids)
        if isinstance(column, ByName):
            return pyarrow.StructArray.from_arrays(list(np.ascontiguousarray(column.values.T)), list(column.names))
        if isinstance(column, Plain):
            return pyarrow.array(column.values, pyarrow.infer_type([column.example]))
        if isinstance(column, np.ndarray):
            if column.ndim == 1:
                return pyarrow.array(column)
            return pyarrow.FixedSizeListArray.from_arrays(column.astype(np.float32).ravel(), column.shape[1])
        with _one_type(column.column):
            return pyarrow.array(column.values, self._kept_types[column.column])


def _types_in(source: Input, keep: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yields each column with its type. Where the format declares none, a pass over the rows yields one a chunk."""
    if source.part.suffix in BINARY_SUFFIXES and (table := open_table(source.part, {})):
        yield from ((name, table.arrow_type(name)) for name in keep)
    elif source.part.suffix in (".csv", ".tsv"):
        yield from ((name, pyarrow.string()) for name in keep)
    else:
        for rows in chunked(source.task.rows_to_predict(source.part, keep)):
            for place, name in enumerate(keep, -len(keep)):
                with _one_type(name):
                    yield name, pyarrow.array([row[place] for row in rows]).type


def _widened(one: Any, other: Any) -> Any:
    """A categorical column stays one only where every input has the same type for it."""
    if one in (other, pyarrow.null()):
        return other
    kinds = (kind.value_type if pyarrow.types.is_dictionary(kind) else kind for kind in (one, other))
    return pyarrow.unify_schemas([pyarrow.schema({"": kind}) for kind in kinds], promote_options="permissive")[0].type


@contextmanager
def _one_type(name: str) -> Iterator[None]:
    """No text is converted, so that an id such as 007 never becomes 7."""
    try:
        yield
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise UserError(
            f"the column {name!r} has cells of several types, which Parquet cannot hold ({error}); write .jsonl"
        ) from None
