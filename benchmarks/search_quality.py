"""What the recipes of docs/search.md gain on SciFact's test split, beside the same recipes in sentence-transformers.

python -m benchmarks.search_quality --scifact FOLDER --output FOLDER [--seeds 0 1 2]

Both libraries train on the rows that we mine from the training split. Rerankers reorder the source embedder's best 100.
Finished runs are kept in the output folder, and several of these commands may share it.
"""

import argparse
import contextlib
import itertools
import json
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

import bert_engine
from benchmarks import search_peers as peers
from benchmarks.timing import default_device, hardware, print_header, print_row
from bert_engine.inference.mining.job import mine
from bert_engine.support.locks import LockBusy, locked, try_lock
from bert_engine.tasks import load_config

# A task, a name, and the columns that it does without.
RECIPES: list[tuple[str, str, list[str]]] = [
    ("embed", "distilled", []),
    ("rerank", "distilled", []),
    ("embed", "mined", ["scores"]),
    ("rerank", "mined", ["scores"]),
    ("embed", "pairs alone", ["negatives", "scores"]),
]
LIBRARIES = ("bert-engine", "sentence-transformers")


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.sources = options, {"embed": options.embedder, "rerank": options.reranker}
        self.mined, self.first = options.output / "mined.jsonl", options.output / "first.txt"
        options.output.mkdir(parents=True, exist_ok=True)
        with locked(options.output / "sources.lock"):
            if not self.file("rerank").exists():
                mine(options.embedder, str(options.scifact), self.mined, {"task.teacher": options.reranker})
                self.score("embed", options.embedder, self.file("embed"), {"task.run_file": self.first})
                self.score("rerank", options.reranker, self.file("rerank"))

    def file(self, *names: object) -> Path:
        return self.options.output / f"{'-'.join(map(str, names))}.json"

    def score(self, task: str, model: Path | str, file: Path, keys: dict[str, Any] | None = None) -> None:
        keys = keys or ({"task.first_stage": str(self.first)} if task == "rerank" else {})
        file.write_text(json.dumps(bert_engine.load(model, keys).evaluate(self.options.scifact)))

    def run(self, library: str, task: str, name: str, without: list[str], seed: int) -> None:
        file = self.file(library, task, name, seed)
        with contextlib.suppress(LockBusy), try_lock(file.with_suffix(".lock")):
            if not file.exists():
                self._train(library, task, without, seed, output := file.with_suffix(""))
                self.score(task, output, file)
                shutil.rmtree(output)

    def _train(self, library: str, task: str, without: list[str], seed: int, output: Path) -> None:
        keys = {"model.init_from": self.sources[task], "data.train": self.mined, "data.ignore_columns": without}
        if library == LIBRARIES[0]:
            bert_engine.train(task, keys | {"output": output, "engine.seed": seed})
            return
        config = load_config(task, keys)
        rows: list[dict[str, Any]] = [
            {"negatives": []} | {key: value for key, value in row.items() if key not in without}
            for row in peers.read_lines(self.mined)
        ]
        (peers.train_embedder if task == "embed" else peers.train_reranker)(
            self.sources[task],
            rows,
            output,
            seed=seed,
            learning_rate=config.engine.optimizer.lr,
            num_train_epochs=config.train.epochs,
            per_device_train_batch_size=config.train.batch_size,
        )

    def cell(self, *files: Path) -> str:
        found = [json.loads(file.read_text())["ndcg_at_10"] for file in files if file.exists()]
        spread = f" ({min(found):.4f} to {max(found):.4f}, {len(found)} seeds)" if len(found) > 1 else ""
        return f"{statistics.mean(found):.4f}{spread}" if found else ""

    def print_table(self) -> None:
        print(hardware(default_device()))
        print_header(["nDCG@10", *LIBRARIES])
        for task in self.sources:
            print_row([f"{task}: the source", self.cell(self.file(task)), ""])
            for name in reversed([name for own, name, _ in RECIPES if own == task]):
                files = ([self.file(one, task, name, seed) for seed in self.options.seeds] for one in LIBRARIES)
                print_row([f"{task}: {name}", *(self.cell(*some) for some in files)])


def parser() -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=__doc__)
    found.add_argument("--scifact", type=Path, required=True)
    found.add_argument("--output", type=Path, required=True)
    found.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    found.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    found.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    return found


def main() -> None:
    options = parser().parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        study = Study(options)
        for seed, (task, name, without), library in itertools.product(options.seeds, RECIPES, LIBRARIES):
            study.run(library, task, name, without, seed)
    study.print_table()


if __name__ == "__main__":
    main()
