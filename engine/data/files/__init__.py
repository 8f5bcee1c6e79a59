"""Paths -> documents or records."""

from engine.data.files.documents import Chunk, Documents, Layout, Text
from engine.data.files.parts import File, Held, InMemory, Part
from engine.data.files.quoting import Quoting
from engine.data.files.records import Record, Table, name_some
from engine.data.files.sources import Source, find_source
from engine.data.files.tables import open_table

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
