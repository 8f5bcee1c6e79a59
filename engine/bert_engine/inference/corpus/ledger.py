"""Remembers what each file in a folder of results was made from, so that a rerun does only what is missing.

A file's record is written before the file takes its name, and has its checksum. So after a kill at any moment the two
either agree, or the file is made again.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bert_engine.support.atomic import remove_abandoned_drafts, replacing
from bert_engine.support.disk import read_json, signature
from bert_engine.support.errors import UserError

_FOLDER, _VERSION = ".bert-engine", 1


class Ledger:
    """`job` holds all that decides the results beside their input, by the name that a message gives it."""

    def __init__(self, folder: Path, job: Mapping[str, Any]) -> None:
        self._folder, self._job = folder, dict(job)

    def check(self, outputs: list[Path]) -> None:
        """Refuses to write over files that are not ours, or to put results beside those of another job."""
        for output in outputs:
            if output.exists() and not self._record_of(output).is_file():
                raise UserError(f"{output} is there already, and is no result of ours; move it, or name another folder")
        records = self._folder / _FOLDER
        for path in sorted(records.rglob("*.json")):
            output, record = self._folder / path.relative_to(records).with_suffix(""), read_json(path)
            then = record.get("job", self._job)
            changed = [key for key in {**self._job, **then} if then.get(key) != self._job.get(key)]
            if changed and output.exists():
                key = changed[0]
                values = f" was {then.get(key)} and is now {self._job.get(key)}" if "." in key else " has changed"
                raise UserError(
                    f"{key}{values} since {output} was written, and a folder must not mix the results of two jobs; "
                    "put that back, name another folder, or remove this one"
                )

    def is_done(self, source: Path, output: Path) -> bool:
        record = read_json(self._record_of(output))
        return output.is_file() and record == self._record(signature(source), output)

    def note(self, source: list[int], draft: Path, output: Path) -> None:
        """`source` is the input's signature from before it was read."""
        with replacing(self._record_of(output), tidy=False) as record:
            record.write_text(json.dumps(self._record(source, draft), indent=1))

    def tidy(self, outputs: list[Path]) -> None:
        """Removes the drafts that killed jobs have left beside these files and their records."""
        for folder in {path.parent for output in outputs for path in (output, self._record_of(output))}:
            remove_abandoned_drafts(folder)

    def _record(self, source: list[int], written: Path) -> dict[str, Any]:
        return {"version": _VERSION, "job": self._job, "input": source, "output": signature(written)}

    def _record_of(self, output: Path) -> Path:
        return self._folder / _FOLDER / f"{output.relative_to(self._folder)}.json"
