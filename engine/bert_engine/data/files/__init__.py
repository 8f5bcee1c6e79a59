"""Paths -> documents or records."""

from bert_engine.data.files.documents import Chunk, Documents, Layout, Text
from bert_engine.data.files.parts import File, Held, InMemory, Part
from bert_engine.data.files.quoting import Quoting
from bert_engine.data.files.records import Record, Table, name_some
from bert_engine.data.files.sources import Source, find_source
from bert_engine.data.files.tables import open_table

__all__ = [
    "Chunk",
    "Documents",
    "File",
    "Held",
    "InMemory",
    "Layout",
    "Part",
    "Quoting",
    "Record",
    "Source",
    "Table",
    "Text",
    "find_source",
    "name_some",
    "open_table",
]
