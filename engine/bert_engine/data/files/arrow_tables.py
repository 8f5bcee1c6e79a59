"""Parquet and Arrow, in files or in memory, through pyarrow."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from bert_engine.data.files.decoding import unpack
from bert_engine.data.files.dialect import MAX_CHARS, too_long
from bert_engine.data.files.parts import InMemory, Part
from bert_engine.data.files.records import Record, RecordBatch, Table, Wanted
from bert_engine.support.errors import UserError

PARQUET, ARROW = "Parquet", "Arrow"
_BLOCK_ROWS = 256


class ArrowTable(Table):
    unit = "row"

    def __init__(self, part: Part, format: str) -> None:
        self.name, self.format, self._part = part.name, format, part
        with self._open([]) as (schema, _):
            self.columns, self._schema = schema.names, schema
            self._metadata = (schema.metadata or {}).get(b"huggingface", b"{}")

    def _records(self, wanted: Wanted, optional: Collection[str]) -> Iterator[Record]:
        for batch in self._batches(wanted, _BLOCK_ROWS):
            for number, *values in zip(batch.numbers, *(column.to_pylist() for column in batch.columns), strict=True):
                yield Record(self, number, tuple(values))

    def batches(self, wanted: Wanted, rows: int, optional: Collection[str] = ()) -> Iterator[RecordBatch]:
        if any(map(self._is_joined, wanted.values())):
            return super().batches(wanted, rows)
        return self._batches(wanted, rows)

    def _batches(self, wanted: Wanted, rows: int) -> Iterator[RecordBatch]:
        names, first = [self.find(column, key) for key, column in wanted.items()], 1
        with self._open(list(dict.fromkeys(names)), rows) as (_, blocks):
            for block in blocks:
                for start in range(0, len(block), rows):
                    numbers = range(first, first + min(rows, len(block) - start))
                    columns = [block.column(name).slice(start, rows) for name in names]
                    self._check_sizes(columns, numbers)
                    yield RecordBatch(self, numbers, columns)
                    first = numbers.stop

    def _check_sizes(self, columns: list[Any], numbers: range) -> None:
        for column in (column for column in columns if column.nbytes > MAX_CHARS):
            for number, cell in zip(numbers, column, strict=True):
                if isinstance(value := cell.as_py(), str) and len(value) > MAX_CHARS:
                    raise too_long(self.place(number), "cell")

    def arrow_type(self, column: str) -> Any:
        return self._schema.field(self.find(column, "data.keep_columns")).type

    def class_names(self, column: str) -> list[str] | None:
        features = json.loads(self._metadata).get("info", {}).get("features", {})
        feature = features.get(self.find(column, "data.label_column"))
        while isinstance(feature, list) or (feature and "feature" in feature):  # A list of labels, such as tags.
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        return feature["names"] if feature and feature.get("_type") == "ClassLabel" else None

    @contextmanager
    def _open(self, names: list[str], rows: int = _BLOCK_ROWS) -> Iterator[tuple[Any, Iterable[Any]]]:
        """Yields the schema, and blocks of rows that have at least these columns."""
        if isinstance(self._part, InMemory):
            yield self._part.table.schema, self._part.table.to_batches()
            return
        try:
            import pyarrow.ipc
            import pyarrow.parquet
        except ImportError:
            raise UserError(f"{self.name}: reading {self.format} needs pyarrow; run: pip install pyarrow") from None
        with self._part.open() as file:
            try:
                if self.format == PARQUET:
                    table = pyarrow.parquet.ParquetFile(unpack(file), buffer_size=1 << 20, pre_buffer=False)
                    yield table.schema_arrow, table.iter_batches(batch_size=rows, columns=names)
                elif unpack(file).read(6) == b"ARROW1":
                    table = pyarrow.ipc.open_file(unpack(file))
                    yield table.schema, map(table.get_batch, range(table.num_record_batches))
                else:
                    table = pyarrow.ipc.open_stream(unpack(file))
                    yield table.schema, table
            except UserError:
                raise
            except Exception as error:  # pyarrow's, and those of each decompressor.
                raise UserError(f"{self.name} is damaged or is not {self.format} ({error}); copy it again") from error
