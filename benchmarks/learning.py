"""How soon a recipe reaches a validation loss: ours and a tuned PyTorch peer's, in one process.

    python -m benchmarks.learning data.train=TEXT data.valid=TEXT data.tokenizer=google-bert/bert-base-uncased

It draws both curves, and then takes each change back out of `speedrun` for a run of as many seconds. Our runs
have the steps and the validation of `bert-engine pretrain`, and their seconds count as those of metrics.jsonl do.
Each run is added to --results as it ends. With no KEY=VALUE nothing trains, and the chart is drawn from that file.
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence

from benchmarks import learning_peer
from benchmarks.timing import default_device, hardware, print_header, print_row
from bert_engine.data.batches import validation_batches
from bert_engine.data.batches.feeding import micro_batches
from bert_engine.data.corpus import Corpus, prepare_corpus
from bert_engine.inference.predictor import Predictor
from bert_engine.models.heads.masked_lm import Bert
from bert_engine.models.huggingface import hf_config
from bert_engine.models.huggingface.folders import CONFIG_FILE, WEIGHTS_FILE
from bert_engine.models.huggingface.hf_weights import as_hugging_face
from bert_engine.runtime.distributed.world import join_world
from bert_engine.runtime.engine import initialize
from bert_engine.tasks import load_config
from bert_engine.tasks.masked_lm.config import Config
from bert_engine.training import origin
from bert_engine.training.architecture import with_architecture
from bert_engine.training.checkpoints.resume import with_total_steps
from bert_engine.training.datasets.base import Opening
from bert_engine.training.datasets.corpus import CorpusData
from bert_engine.training.run import on_this_device, repeatable
from bert_engine.training.signals import StopRequests
from bert_engine.training.steps import Stepper

_EIGHT_LAYERS = "model.hidden_size=512 model.heads=8 model.num_hidden_layers=8 model.max_position_embeddings=128"
_ROWS = "data.seq_length=128 train.batch_size=256 train.micro_batch_size=256"
_NO_DROPOUT = "model.attn_dropout_ratio=0 model.hidden_dropout_ratio=0"
_BASE = "modernbert-base data.seq_length=512"
_BERT = f"bert-base {_EIGHT_LAYERS} {_ROWS} {_NO_DROPOUT} engine.optimizer.lr=1e-3"
_MODERN = (
    f"bert-base model.family=modernbert {_EIGHT_LAYERS} model.intermediate_size=1344 {_ROWS} data.mask_ratio=0.3 "
    "data.valid_mask_ratio=0.15 engine.optimizer.lr=1.5e-3 engine.schedule.warmup_ratio=0.05 train.steps=2000"
)
# A shipped config's name, and what to change in it.
RECIPES = {
    "speedrun": "speedrun",
    "bert-adamw": f"{_BERT} train.steps=2000",
    "bert-fp8": f"{_BERT} train.steps=2000 engine.precision=fp8",
    "modernbert-adamw": _MODERN,
    "modernbert-fp8": f"{_MODERN} engine.precision=fp8",
    "bert-base": "bert-base",
    "base": _BASE,
    "base-adamw": f"{_BASE} engine.optimizer.name=adamw engine.optimizer.lr=8e-4",
    "base-short-decay": f"{_BASE} engine.schedule.decay_ratio=0.2",
    "base-frequencies": f"{_BASE} task.decoder_bias=frequencies",
}
UNDONE = {
    "adamw": "speedrun engine.optimizer.name=adamw engine.optimizer.lr=2e-3",
    "window-64": "speedrun model.window=64",
    "masks-15": "speedrun data.mask_ratio=0.15",
    "8-layers": f"speedrun {_EIGHT_LAYERS} model.intermediate_size=1344 engine.optimizer.lr=4e-3",
    "momentum-0.95": "speedrun engine.optimizer.momentum=0.95",
    "linear": "speedrun engine.schedule.name=linear",
    "zero-bias": "speedrun task.decoder_bias=zeros",
}
CURVES = {"speedrun": "bert-engine, speedrun", "peer": "tuned PyTorch, Muon"}
FP8_CURVES = {
    **{"bert-adamw": "BERT, bf16", "bert-fp8": "BERT, FP8"},
    **{"modernbert-adamw": "ModernBERT, bf16", "modernbert-fp8": "ModernBERT, FP8"},
}
_TIMED_STEPS, _ROWS_IN_TRANSFORMERS = 32, 32


class Point(NamedTuple):
    step: int
    seconds: float
    loss: float
    skipped: int = 0


def configured(recipe: Sequence[str]) -> Config:
    config = load_config(recipe[0], recipe[1:])
    assert isinstance(config, Config)
    return with_architecture(on_this_device(config, join_world(config.engine.device)), None)


def train(config: Config, corpus: Corpus, stops: Sequence[int], validates: bool = True) -> tuple[list[Point], Bert]:
    """A run with no folder, and with a point after each of the steps in `stops`."""
    gc.collect()  # the graphs of the run before
    torch.cuda.empty_cache()
    data = CorpusData(Opening(config, config.output, None, corpus.tokenizer, None, print))
    data.corpus = corpus
    with origin.seeded(config.engine.seed):
        model = Bert(origin.from_scratch(config, corpus.tokenizer))
    data.initialize(model)
    trainer = initialize(model, with_total_steps(config.engine, config.total_steps))
    trainer.owns_weights = True
    curve, seconds = [], 0.0
    predictor = Predictor(data.task, model, trainer.world, trainer.evaluating, data.config.train.micro_batch_size)
    with repeatable(config), Stepper(data, trainer, StopRequests(trainer.world)).steps() as steps:
        started = time.perf_counter()
        for number, step in zip(range(1, max(stops) + 1), steps, strict=False):
            if number in stops:
                step.end.wait()
                seconds += time.perf_counter() - started
                loss = predictor.score(data.valid).metrics["loss"] if validates else step.report.result().loss
                curve.append(Point(number, seconds, loss, step.report.result().skipped_steps))
                started = time.perf_counter()
    return curve, model


def lasting(config: Config, corpus: Corpus, seconds: float) -> Config:
    """With as many steps as take about so long. The timed ones take about half a second."""
    rows = config.train.batch_size * config.data.seq_length
    timed = max(4, _TIMED_STEPS * 2**15 // max(rows, 2**14))
    first, last = train(config.updated({"train.steps": 4 + timed}), corpus, [4, 4 + timed], validates=False)[0]
    return config.updated({"train.steps": max(1, round(seconds * timed / (last.seconds - first.seconds)))})


@torch.no_grad()
def loss_in_transformers(model: Bert, config: Config, corpus: Corpus) -> float:
    """Of the exported model in fp32, on our validation's masks. Each piece of a row is a padded row there."""
    from transformers import AutoModelForMaskedLM

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_text(json.dumps(hf_config.to_json(model.config, {})))
        weights = as_hugging_face(model.state_dict(), model.config)
        save_file({name: x.cpu().contiguous() for name, x in weights.items()}, Path(folder, WEIGHTS_FILE))
        theirs = AutoModelForMaskedLM.from_pretrained(folder).to(model.words.device)
    valid, total, count = validation_batches(corpus.valid, corpus.tokenizer, config.data), 0.0, 0
    for rows in micro_batches(valid.batch_size, _ROWS_IN_TRANSFORMERS, rank=0, size=1):
        batch = valid.batch(0, rows)
        count += batch.labelled()
        batch = batch.to(theirs.device)
        pieces = [piece for piece in batch["input_ids"].split(batch["cu_seqlens"].diff().tolist()) if len(piece)]
        real = pad_sequence([torch.ones_like(piece) for piece in pieces], batch_first=True)
        logits = theirs(pad_sequence(pieces, batch_first=True), attention_mask=real).logits[real.bool()]
        total += F.cross_entropy(logits[batch["masked_positions"]], batch["labels"], reduction="sum").item()
    return total / count


def evenly(steps: int, points: int) -> list[int]:
    return [steps * point // points for point in range(1, points + 1)]


def measure(options: argparse.Namespace, results: list[dict[str, Any]]) -> None:
    def recipe(name: str, seed: int) -> Config:
        return configured([*(RECIPES | UNDONE)[name].split(), *options.overrides, f"engine.seed={seed}"])

    corpus, machine = prepare_corpus(recipe("speedrun", 0).data, options.output), hardware(default_device())
    print(machine)
    print_header(["Recipe", "Seed", "Steps", "Seconds", "Validation loss", "Skipped", "By transformers"])
    speedrun_seconds = None
    for name in options.runs:
        for seed in options.seeds if name == "speedrun" else options.seeds[:1]:
            result: dict[str, Any] = {"name": name, "seed": seed, "hardware": machine}
            if name == "peer":
                curve = [Point(*at) for at in learning_peer.train(corpus, evenly(options.peer_steps, options.points))]
            else:
                config, seconds = recipe(name, seed), options.seconds or (speedrun_seconds if name in UNDONE else None)
                config = lasting(config, corpus, seconds) if seconds else config
                curve, model = train(
                    config, corpus, evenly(config.total_steps, options.points if name in CURVES | FP8_CURVES else 1)
                )
            end = curve[-1]
            speedrun_seconds = end.seconds if name == "speedrun" else speedrun_seconds
            results.append(result | {"curve": [(step, round(at, 3), round(loss, 4)) for step, at, loss, _ in curve]})
            save(results, options.results)
            check = ""
            if options.transformers and name == "speedrun" and seed == options.seeds[-1]:
                results[-1]["transformers"] = loss_in_transformers(model, config, corpus)
                check = f"{results[-1]['transformers']:.3f}"
                save(results, options.results)
            print_row([name, seed, f"{end.step:,}", f"{end.seconds:.1f}", f"{end.loss:.3f}", end.skipped, check])


def save(results: list[dict[str, Any]], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(result) + "\n" for result in results))


def draw(results: list[dict[str, Any]], curves: dict[str, str], target: float | None, path: Path) -> None:
    """The first run of each of `curves`: by the second up to a `target`, and otherwise by the step."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, label in curves.items():
        if result := next((result for result in results if result["name"] == name), None):
            steps, seconds, losses = zip(*result["curve"], strict=True)
            axes.plot(seconds if target else steps, losses, "x--" if "fp8" in name else ".-", label=label)
            axes.set_title(result["hardware"])
    if not axes.lines:
        return
    if target:
        axes.axhline(target, color="gray", linestyle=":", label=f"a loss of {target}")
    axes.set(xlabel="seconds in steps" if target else "steps", ylabel="validation loss (nats)", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for each of our runs")
    parser.add_argument("--runs", nargs="+", choices=[*RECIPES, "peer", *UNDONE], default=[*CURVES, *UNDONE])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="for speedrun; other runs take the first")
    parser.add_argument("--seconds", type=float, help="for each of our runs, in place of its steps")
    parser.add_argument("--transformers", action="store_true", help="also score speedrun's last model there")
    parser.add_argument("--peer-steps", type=int, default=learning_peer.STEPS)
    parser.add_argument("--points", type=int, default=10, help="validations in a curve")
    parser.add_argument("--target", type=float, default=3.5, help="the loss that the chart marks")
    parser.add_argument("--output", type=Path, default=Path("runs/learning"), help="for the token store")
    parser.add_argument("--results", type=Path, default=Path("runs/learning/learning.jsonl"), help="a line a run")
    options = parser.parse_args()
    if not options.overrides and not options.results.is_file():
        parser.error(f"needs data.train=TEXT to train on, or {options.results} to draw")
    results = list(map(json.loads, options.results.read_text().splitlines())) if options.results.is_file() else []
    if options.overrides:
        measure(options, results)
    draw(results, CURVES, options.target, options.results.with_suffix(".png"))
    draw(results, FP8_CURVES, None, options.results.with_name("fp8.png"))


if __name__ == "__main__":
    main()
