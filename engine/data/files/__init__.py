"""Paths -> documents or records."""

from engine.data.files.finding import find_files, name_some

__all__ = ["find_files", "name_some"]
