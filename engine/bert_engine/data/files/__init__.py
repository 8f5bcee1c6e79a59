"""Paths -> documents or records."""

from bert_engine.data.files.class_folders import class_folders
from bert_engine.data.files.dialect import Dialect, Quoting
from bert_engine.data.files.documents import Chunk, Documents, Text, TextOptions
from bert_engine.data.files.grids import text_columns
from bert_engine.data.files.parts import File, InMemory, InMemorySplits, Part, Qrels
from bert_engine.data.files.records import Record, RecordBatch, Table, name_some
from bert_engine.data.files.sources import Source, find_source
from bert_engine.data.files.tables import check_dialect, open_table

__all__ = [
    "Chunk",
    "Dialect",
    "Documents",
    "File",
    "InMemory",
    "InMemorySplits",
    "Part",
    "Qrels",
    "Quoting",
    "Record",
    "RecordBatch",
    "Source",
    "Table",
    "Text",
    "TextOptions",
    "check_dialect",
    "class_folders",
    "find_source",
    "name_some",
    "open_table",
    "text_columns",
]
