"""Parquet and Arrow, in files or in memory, through pyarrow."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from bert_engine.data.files.decoding import unpack
from bert_engine.data.files.parts import InMemory, Part
from bert_engine.data.files.records import Record, Table, Wanted, find_column
from bert_engine.support.errors import UserError

PARQUET, ARROW = "Parquet", "Arrow"
_BLOCK_ROWS = 256


class ArrowTable(Table):
    unit = "row"

    def __init__(self, part: Part, format: str) -> None:
        self.name, self.format, self._part = part.name, format, part
        with self._open([]) as (schema, _):
            self.columns = schema.names
            self._metadata = (schema.metadata or {}).get(b"huggingface", b"{}")

    def records(self, wanted: Wanted, strict: bool = False) -> Iterator[Record]:
        names = [find_column(self.columns, column, key, self.name) for key, column in wanted.items()]
        number = 0
        with self._open(list(dict.fromkeys(names))) as (_, blocks):
            for block in blocks:
                for start in range(0, len(block), _BLOCK_ROWS):
                    columns = [block.column(name).slice(start, _BLOCK_ROWS).to_pylist() for name in names]
                    for values in zip(*columns, strict=True):
                        number += 1
                        yield Record(self, number, values)

    def class_names(self, column: str) -> list[str] | None:
        features = json.loads(self._metadata).get("info", {}).get("features", {})
        feature = features.get(find_column(self.columns, column, "the label column", self.name))
        while isinstance(feature, list) or (feature and "feature" in feature):  # A list of labels, such as tags.
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        return feature["names"] if feature and feature.get("_type") == "ClassLabel" else None

    @contextmanager
    def _open(self, names: list[str]) -> Iterator[tuple[Any, Iterable[Any]]]:
        """The schema, and blocks of rows that have at least these columns."""
        if isinstance(self._part, InMemory):
            yield self._part.table.schema, [self._part.table]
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
                    yield table.schema_arrow, table.iter_batches(batch_size=_BLOCK_ROWS, columns=names)
                elif unpack(file).read(6) == b"ARROW1":
                    table = pyarrow.ipc.open_file(unpack(file))
                    yield table.schema, map(table.get_batch, range(table.num_record_batches))
                else:
                    table = pyarrow.ipc.open_stream(unpack(file))
                    yield table.schema, table
            except Exception as error:  # pyarrow's, and those of each decompressor.
                raise UserError(f"{self.name} is damaged or is not {self.format} ({error}); copy it again") from error
