"""Banking77's accuracy and WNUT 17's F1 over several seeds, by the shipped configs and by Trainer on their recipes.

python -m benchmarks.tasks_quality --banking77 FOLDER --wnut17 FOLDER

Both learn from the whole training file and keep their last model, so what a run validates on has no effect.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers

import bert_engine
from benchmarks import tasks_peers as peers
from benchmarks.timing import default_device, hardware, print_header, print_row
from bert_engine.data.files import File
from bert_engine.inference.model import Model
from bert_engine.tasks import load_config
from bert_engine.tasks.tag.conll import read_blocks
from bert_engine.tasks.tag.entities import Scheme, find_entities, score_entities

NAMES = {"classify": "Banking77, accuracy", "tag": "WNUT 17, F1"}


def files_of(task: str, options: argparse.Namespace) -> tuple[Path, Path]:
    if task == "classify":
        return options.banking77 / "train.csv", options.banking77 / "test.csv"
    return options.wnut17 / "wnut17train.conll", options.wnut17 / "emerging.test.annotated"


def ours(task: str, seed: int, options: argparse.Namespace, output: Path) -> float:
    train, test = files_of(task, options)
    own = {"data.valid": test} | ({"data.label_column": "category"} if task == "classify" else {})
    usual = {"model.init_from": options.model, "data.train": train, "engine.seed": seed, "train.keep_best": False}
    bert_engine.train(task, usual | own | {"output": output})
    return Model(str(output), {}).score(test).metrics["accuracy" if task == "classify" else "f1"]


def theirs(task: str, seed: int, options: argparse.Namespace, output: Path) -> float:
    config, (train, test) = load_config(task, {"data.train": "unused"}), files_of(task, options)
    recipe = peers.Recipe(config.engine.optimizer.lr, int(config.train.epochs or 0), config.train.batch_size, seed)
    for group in config.engine.optimizer.groups:
        recipe = recipe._replace(head_factor=group.lr_factor)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if task == "classify":
        trainer = peers.classify(options.model, peers.read_csv(train), recipe, output).trainer
        labels = list(trainer.model.config.id2label.values())
        found = trainer.predict(peers.encode_texts(tokenizer, peers.read_csv(test), labels))
        return float((found.predictions.argmax(1) == found.label_ids).mean())
    learned, sentences = (
        [([row[0] for row in rows], [row[-1] for row in rows]) for _, rows in read_blocks(File(path))]
        for path in (train, test)
    )
    trainer = peers.tag(options.model, learned, recipe, output).trainer
    scheme = Scheme(list(trainer.model.config.id2label.values()))
    examples, pairs = peers.encode_words(tokenizer, sentences, scheme.names), []
    for (_, tags), example, ids in zip(
        sentences, examples, trainer.predict(examples).predictions.argmax(2), strict=True
    ):
        guesses = np.full(len(tags), -1)
        for word, guess in zip(example["words"], ids, strict=False):
            if word is not None:
                guesses[word] = guess
        pairs.append(([scheme.tags[scheme.names.index(tag)] for tag in tags], scheme.read(guesses)))
    return score_entities((one, find_entities(one), two, find_entities(two)) for one, two in pairs).metrics["f1"]


def score(side: str, task: str, seed: int, options: argparse.Namespace) -> float:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        found = 100 * (ours if side == "ours" else theirs)(task, seed, options, Path(scratch, "run"))
    print(f"{NAMES[task]}, {side}, seed {seed}: {found:.2f}", file=sys.stderr, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking77", type=Path, required=True)
    parser.add_argument("--wnut17", type=Path, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=12, help="runs at a time; Trainer's mostly wait for the host")
    options = parser.parse_args()
    seeds, sides = range(options.seeds), ("theirs", "ours")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {key: pool.submit(score, *key, options) for key in itertools.product(sides, NAMES, seeds)}
        print(hardware(default_device()) + "\n")
        print_header(["", "`Trainer`", "Ours"])
        for task, name in NAMES.items():
            found = [[jobs[side, task, seed].result() for seed in seeds] for side in sides]
            cells = [f"{statistics.mean(some):.2f} ({', '.join(f'{one:.1f}' for one in some)})" for some in found]
            print_row([name, *cells])


if __name__ == "__main__":
    main()
