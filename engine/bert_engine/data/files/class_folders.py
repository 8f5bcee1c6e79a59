"""A folder for each class, with a file for each text, as IMDB's reviews and the 20 newsgroups come."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from bert_engine.data.files.dialect import MAX_CHARS, too_long
from bert_engine.data.files.parts import File, Part
from bert_engine.data.files.records import Record, Table, Wanted
from bert_engine.data.files.tables import open_table


class ClassFolders(Table):
    format = "a folder for each class"

    def __init__(self, root: Path, files: Sequence[File], passed_over: Sequence[str]) -> None:
        self.name, self.columns, self._files = str(root), ["text", "label"], files
        self.passed_over = passed_over  # the files beside the folders

    def _records(self, wanted: Wanted, optional: Collection[str]) -> Iterator[Record]:
        names = [self.find(column, key) for key, column in wanted.items()]
        for number, file in enumerate(self._files, 1):
            with file.text() as text:
                content = text.read(MAX_CHARS + 1)
            if len(content) > MAX_CHARS:
                raise too_long(file.name, "file")
            row = {"text": content.strip(), "label": file.path.absolute().parent.name}
            yield Record(self, number, tuple([row[name] for name in names]))

    def place(self, number: int) -> str:
        return self._files[number - 1].name


def class_folders(parts: Sequence[Part], expected: Wanted) -> ClassFolders | None:
    """Returns `parts` as one table if they are plain texts, several each, in two or more folders side by side."""
    files = [part for part in parts if isinstance(part, File)]
    if len(files) < max(len(parts), 2):
        return None
    folders = [file.path.absolute().parent for file in files]
    root, sizes = Path(os.path.commonpath(folders)), Counter(folders)
    beside = sizes.pop(root, 0)
    if len(sizes) < 2 or sizes.total() <= max(len(sizes), beside) or any(folder.parent != root for folder in sizes):
        return None
    texts = [file for file, folder in zip(files, folders, strict=True) if folder != root]
    if any(open_table(file, expected) for file in dict(zip(folders, files, strict=True)).values() if file in texts):
        return None
    return ClassFolders(root, texts, [file.name for file, folder in zip(files, folders, strict=True) if folder == root])
