"""Predictions as a Parquet file."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from bert_engine.inference.corpus.writers import Writer
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answer, Answers, ByName, Chosen, Plain

try:
    import pyarrow
    import pyarrow.parquet
except ImportError:
    raise UserError("writing Parquet needs pyarrow; run: pip install pyarrow") from None


class ParquetWriter(Writer):
    """A column that is copied through has the type that `kept_types` gives it, or else that of its first rows."""

    def __init__(self, kept_types: Mapping[str, Any]) -> None:
        self._kept_types = kept_types
        self._writer: Any = None

    def begin(self, file: IO[bytes], example: Answers, stack: ExitStack) -> None:
        def close(failure: object, *_: object) -> None:
            if self._writer is None and not failure:
                self.write(file, self.encode(example)[:0])
            if self._writer is not None:
                self._writer.close()

        stack.push(close)

    def encode(self, answers: Answers) -> Any:
        return pyarrow.table({name: self._array(column) for name, column in answers.items()})

    def write(self, file: IO[bytes], encoded: Any) -> None:
        if self._writer is None:
            fields = [one.with_type(_with_texts_for_nulls(one.type)) for one in encoded.schema]
            texts = [field.name for field in fields if field.type == pyarrow.string()]  # Numbers seldom repeat.
            try:
                self._writer = pyarrow.parquet.ParquetWriter(file, pyarrow.schema(fields), use_dictionary=texts)
            except pyarrow.ArrowNotImplementedError as error:
                raise UserError(f"Parquet cannot hold one of data.keep_columns ({error}); write .jsonl") from None
        for place, (field, column) in enumerate(zip(self._writer.schema, encoded.columns, strict=True)):
            if column.type != field.type:
                encoded = encoded.set_column(place, field, _converted(column, field))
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
        try:
            return pyarrow.array(column.values, self._kept_types.get(column.column))
        except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
            raise _mixed(column.column, error) from None


def _with_texts_for_nulls(kind: Any) -> Any:
    """Cells and lists that are all empty in the first rows may hold texts in later ones."""
    if kind == pyarrow.list_(pyarrow.null()):
        return pyarrow.list_(pyarrow.string())
    return pyarrow.string() if kind == pyarrow.null() else kind


def _converted(column: Any, field: Any) -> Any:
    """Converts nothing but missing cells and numbers, so that an id such as 007 never becomes 7."""
    is_number = (pyarrow.types.is_integer, pyarrow.types.is_floating)
    both_numbers = all(any(test(kind) for test in is_number) for kind in (column.type, field.type))
    try:
        if not both_numbers and column.type != pyarrow.null() and field.type != pyarrow.string():
            schemas = [pyarrow.schema([field.with_type(kind)]) for kind in (field.type, column.type)]
            if pyarrow.unify_schemas(schemas, promote_options="permissive") != schemas[0]:  # It would drop or round.
                raise _mixed(field.name, f"first {field.type}, later {column.type}")
            return pyarrow.array(column.to_pylist(), field.type)
        return column.cast(field.type)
    except pyarrow.ArrowException as error:
        raise _mixed(field.name, error) from None


def _mixed(name: str, error: Exception | str) -> UserError:
    return UserError(
        f"the column {name!r} has cells of several types, which Parquet cannot hold ({error}); write .jsonl"
    )
