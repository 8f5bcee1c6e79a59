"""fastText's files: a text a line, with words such as `__label__sport` among its own."""

import re
from collections.abc import Collection, Iterator
from functools import cached_property

from bert_engine.data.files.parts import File
from bert_engine.data.files.records import Record, Table, Wanted

LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


class FastTextTable(Table):
    """Labels come as lists if any line has several."""

    format = "fastText"

    def __init__(self, file: File) -> None:
        self.name, self.columns, self._file = file.name, ["text", "label"], file

    def _records(self, wanted: Wanted, optional: Collection[str]) -> Iterator[Record]:
        names = [self.find(column, key) for key, column in wanted.items()]
        as_lists = "label" in names and self._has_several_labels
        for number, line in self._file.lines():
            if line.strip():
                labels = LABEL.findall(line)
                row = {"text": LABEL.sub("", line).strip(), "label": labels if as_lists else "".join(labels)}
                yield Record(self, number, tuple([row[name] for name in names]))

    @cached_property
    def _has_several_labels(self) -> bool:
        return any(len(LABEL.findall(line)) > 1 for _, line in self._file.lines())
