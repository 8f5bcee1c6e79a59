"""Writes where a model is wrong: the scores of each class, its confusion matrix, and its mistakes."""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bert_engine.data.files import File, Part
from bert_engine.inference.corpus.writers import as_text
from bert_engine.inference.report import confusion
from bert_engine.metrics.mistakes import Analysis
from bert_engine.support.atomic import replacing, writing
from bert_engine.support.errors import UserError

_MISTAKES, _CLASSES, _CONFUSION, _PICTURE = _FILES = "mistakes.csv", "classes.csv", "confusion.csv", "confusion.png"
_COLUMNS = ("file", "line", "text", "actual", "predicted")
_PLACE = re.compile(r"(.*?)(?:, (?:line|row) (\d+))?", re.DOTALL)


def check_folder(folder: Path, inputs: Sequence[Part] = ()) -> None:
    """Refuses one in which a report would overwrite its inputs, or files that are no report's."""
    with writing(folder):
        taken = [name for name in _FILES if (folder / name).exists()]
        if folder.exists() and not folder.is_dir():
            raise UserError(f"a report needs a folder; {folder} is a file")
        if taken and not (
            _MISTAKES in taken and (folder / _MISTAKES).read_bytes().startswith(",".join(_COLUMNS).encode())
        ):
            raise UserError(f"a report would overwrite {', '.join(taken)} in {folder}; move that away")
        for name, part in itertools.product(taken, inputs):
            if isinstance(part, File) and part.path.samefile(folder / name):
                raise UserError(f"a report in {folder} would overwrite {part.name}, which is read; name another folder")


def write_report(folder: Path, analysis: Analysis) -> None:
    check_folder(folder)
    mistakes, counts, pairs = analysis
    ranked = sorted(mistakes, key=lambda mistake: -mistake.confidence)
    rows = ((*match.groups(), *one[1:]) for one in ranked if (match := _PLACE.fullmatch(one.place)))
    _write_table(folder / _MISTAKES, (*_COLUMNS, "confidence" if counts else "error"), rows)
    if counts is None or pairs is None:
        with writing(folder):
            for name in (_CLASSES, _CONFUSION, _PICTURE):
                (folder / name).unlink(missing_ok=True)
        return
    columns = (counts.precision.round(7), counts.recall.round(7), counts.f1.round(7), counts.actual, counts.guessed)
    header = ("class", "precision", "recall", "f1", "count", "predicted")
    _write_table(folder / _CLASSES, header, zip(counts.names, *(one.tolist() for one in columns), strict=True))
    cells = sorted(pairs.items(), key=lambda cell: (-cell[1], str(cell[0])))
    _write_table(folder / _CONFUSION, ("actual", "predicted", "count"), ((*pair, count) for pair, count in cells))
    with replacing(folder / _PICTURE) as draft:
        confusion.draw(counts.names, pairs).save(draft, format="png", compress_level=3)


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows([header, *([as_text(cell) for cell in row] for row in rows)])
