"""What class weights, a teacher, spans and running text do to the scores on a test file, over several seeds.

python -m benchmarks.labelling --banking77 FOLDER --wnut17 FOLDER
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import multiprocessing
import random
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import bert_engine
from benchmarks.timing import default_device, hardware, print_header, print_row
from bert_engine.data.files import File
from bert_engine.tasks.tag.conll import read_blocks
from bert_engine.tasks.tag.entities import OUTSIDE, find_entities, parse_tag

Figures = Iterator[tuple[str, float]]
_CLOSES = re.compile(r"[.,!?:;)]+|'s")


class Bench:
    def __init__(self, options: argparse.Namespace, seed: int, folder: Path) -> None:
        self._options, self._seed, self._folder, self._names = options, seed, folder, itertools.count()

    def _train(self, task: str, data: Path, keys: dict[str, Any]) -> Any:
        usual = {"model.init_from": self._options.model, "data.train": data, "engine.seed": self._seed}
        output = self._folder / f"run-{next(self._names)}"
        return bert_engine.load(bert_engine.train(task, usual | keys | {"output": output}).model)

    def _write(self, rows: list[dict[str, Any]]) -> Path:
        path = self._folder / f"data-{next(self._names)}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def _intents(self, split: str) -> list[dict[str, Any]]:
        with (self._options.banking77 / f"{split}.csv").open(newline="", encoding="utf-8") as file:
            return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]

    def _spans(self, file: Path, closes_up: bool = False) -> Path:
        """Joins the words by spaces. With `closes_up` there is none before a closing mark, as people write."""
        rows = []
        for _, lines in read_blocks(File(file)):
            text, ends = "", []
            for word, *_ in lines:
                text += word if not text or (closes_up and _CLOSES.fullmatch(word)) else f" {word}"
                ends.append(len(text))
            found = find_entities(parse_tag(line[-1]) or OUTSIDE for line in lines)
            spans = [(ends[first] - len(lines[first][0]), ends[stop - 1], kind) for kind, first, stop in found]
            rows.append({"text": text, "label": spans})
        return self._write(rows)

    def student(self) -> Figures:
        rows, test = self._intents("train"), self._write(self._intents("test"))
        teacher = self._train("classify", self._write(rows), {})
        yield "Banking77, accuracy: the teacher", teacher.evaluate(test)["accuracy"]
        texts = self._write([{"text": row["text"]} for row in rows])
        for epochs, rate in ((3, 1e-4), (8, 1e-4), (3, 3e-4)):
            keys = {"task.teacher": teacher.found.name, "model.keep_layers": 3}
            student = self._train("classify", texts, keys | {"train.epochs": epochs, "engine.optimizer.lr": rate})
            yield f"Its student of 3 layers, {epochs} epochs at {rate:g}", student.evaluate(test)["accuracy"]

    def rare(self) -> Figures:
        """Four of the 77 intents, or 5% of the rows, are the rare class."""
        train, test = self._intents("train"), self._intents("test")
        rare = random.Random(0).sample(sorted({row["label"] for row in test}), 4)
        train, test = ([row | {"label": row["label"] in rare} for row in rows] for rows in (train, test))
        for count in (1000, 4000):
            file = self._write(random.Random(0).sample(train, count))
            for name, keys in (
                ("plain", {}),
                ("balanced and auto", {"task.class_weights": "balanced", "task.threshold": "auto"}),
            ):
                score = self._train("classify", file, keys).evaluate(self._write(test))["macro_f1"]
                yield f"A rare class in {count:,} rows, macro F1: {name}", score

    def words(self) -> Figures:
        train, valid, test = self._wnut()
        for source in filter(None, (self._options.model, self._options.other_model)):
            model, name = self._train("tag", train, {"data.valid": valid, "model.init_from": source}), Path(source).name
            yield f"WNUT 17, F1 of {name}: its words", model.evaluate(test)["f1"]
            yield f"{name}: as running text", model.evaluate(self._spans(test))["f1"]
            yield f"{name}: with no space before marks", model.evaluate(self._spans(test, closes_up=True))["f1"]

    def spans(self) -> Figures:
        train, valid, test = map(self._spans, self._wnut())
        yield (
            "WNUT 17, F1: trained and scored as spans",
            self._train("tag", train, {"data.valid": valid}).evaluate(test)["f1"],
        )

    def _wnut(self) -> list[Path]:
        return [
            self._options.wnut17 / name
            for name in ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated")
        ]


def measure(part: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    torch.set_num_threads(1)
    quiet, log, found = io.StringIO(), sys.stderr, {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        for name, score in getattr(Bench(options, seed, Path(scratch)), part)():
            found[name] = 100 * score
            print(f"{name}, seed {seed}: {100 * score:.2f}", file=log, flush=True)
    return found


def main() -> None:
    parts = ["words", "spans", "student", "rare"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking77", type=Path, required=True)
    parser.add_argument("--wnut17", type=Path, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--other-model", help="one with another kind of tokenizer, for running text")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=4, help="processes at a time")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [[pool.submit(measure, part, seed, options) for seed in range(options.seeds)] for part in options.parts]
        print(hardware(default_device()) + "\n")
        print_header(["", "The mean, and each seed"])
        for results in ([job.result() for job in some] for some in jobs):
            for name in results[0]:
                some = [result[name] for result in results]
                print_row([name, f"{statistics.mean(some):.2f} ({', '.join(f'{one:.1f}' for one in some)})"])


if __name__ == "__main__":
    main()
