"""The task `answer` beside transformers: a published model's answers, and training's speed and F1.

python -m benchmarks.answering SQUAD.json [--published NAME [--questions N]] [--train NAME [--steps N]]

Training holds out every sixth article. Both sides get the same windows, recipe and precision, and their speed is that
of the median step after the first third.
"""

import argparse
import contextlib
import io
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from xopen import xopen

import bert_engine
from benchmarks import answering_peer as peer
from benchmarks.tasks_peers import median_step
from bert_engine.metrics.answers import score_answers

LENGTH, STRIDE, BATCH, LOG_EVERY = 384, 128, 32, 10


def rows_of(articles: list[Any]) -> list[dict[str, Any]]:
    return [
        {
            "question": one["question"],
            "context": paragraph["context"],
            "answers": {key: [answer[key] for answer in one["answers"]] for key in ("text", "answer_start")},
        }
        for article in articles
        for paragraph in article["paragraphs"]
        for one in paragraph["qas"]
    ]


def scored(answers: list[str], rows: list[dict[str, Any]]) -> str:
    metrics = score_answers(answers, [row["answers"]["text"] for row in rows]).metrics
    return f"exact match {100 * metrics['exact_match']:.2f}, F1 {100 * metrics['f1']:.2f}"


def compare_published(name: str, rows: list[dict[str, Any]]) -> None:
    ours = bert_engine.load(name)
    answers = [one["answer"] for one in ours.predict([(row["question"], row["context"]) for row in rows])]
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name).to(ours.device)
    theirs = peer.answer(model, transformers.AutoTokenizer.from_pretrained(name), rows, LENGTH, STRIDE)
    same = sum(map(str.__eq__, answers, theirs))
    print(
        f"Ours: {scored(answers, rows)}. transformers: {scored(theirs, rows)}. {same:,} of {len(rows):,} are the same"
    )


def train_ours(options: argparse.Namespace, train: list[Any], test: list[Any], folder: Path) -> tuple[float, str]:
    """Returns the steps a second and the scores. Validation is on a few questions, since the last model is kept."""
    for name, rows in (("train", train), ("valid", test[:BATCH])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {"model.init_from": options.train, "output": folder / "run", "engine.optimizer.lr": options.lr}
    keys |= {"data.train": folder / "train.jsonl", "data.valid": folder / "valid.jsonl", "engine.seed": options.seed}
    keys |= {"train.steps": options.steps, "train.valid_every": 10**6, "train.keep_best": False}
    with contextlib.redirect_stdout(io.StringIO()):
        result = bert_engine.train("answer", keys | {"train.log_every": LOG_EVERY})
    records = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    ends = [record["seconds"] for record in records if "loss" in record]
    found = bert_engine.load(result.model).predict([(row["question"], row["context"]) for row in test])
    return LOG_EVERY / median_step(ends), scored([one["answer"] for one in found], test)


def train_theirs(options: argparse.Namespace, train: list[Any], test: list[Any], folder: Path) -> tuple[float, str]:
    ends, on_gpu = [], torch.cuda.is_available()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())  # Trainer waits for the GPU in each step.

    torch.backends.cuda.enable_cudnn_sdp(False)  # It would make a plan for the new length of nearly each batch.
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.train)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(options.train, dtype=torch.float32)
    recipe = {"learning_rate": options.lr, "weight_decay": 0.01, "warmup_steps": options.steps // 10}
    recipe |= {"per_device_train_batch_size": BATCH, "max_steps": options.steps, "bf16": on_gpu, "seed": options.seed}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    windows = [window["inputs"] for window in peer.windows_of(tokenizer, train, LENGTH, STRIDE)]
    arguments = transformers.TrainingArguments(str(folder / "trainer"), **recipe, **quiet)
    transformers.Trainer(model, arguments, train_dataset=windows, processing_class=tokenizer, callbacks=[Clock]).train()
    return 1 / median_step(ends), scored(peer.answer(model, tokenizer, test, LENGTH, STRIDE), test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("squad", help="a file of SQuAD v1.1")
    parser.add_argument("--published", help="a model that answers questions")
    parser.add_argument("--questions", type=int, help="score a sample of so many; default: all")
    parser.add_argument("--train", help="a model to start from")
    parser.add_argument("--steps", type=int, default=560)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with xopen(options.squad, "rb") as file:
        articles = json.load(file)["data"]

    def sample(rows: list[Any]) -> list[Any]:
        return random.Random(0).sample(rows, options.questions) if options.questions else rows

    if options.published:
        compare_published(options.published, sample(rows_of(articles)))
    if options.train:
        train = rows_of([article for number, article in enumerate(articles) if number % 6])
        for name, side in (("Ours", train_ours), ("Trainer", train_theirs)):
            with tempfile.TemporaryDirectory() as folder:
                speed, scores = side(options, train, sample(rows_of(articles[::6])), Path(folder))
            print(f"{name}: {BATCH * speed:,.0f} windows a second; {scores}", flush=True)


if __name__ == "__main__":
    main()
