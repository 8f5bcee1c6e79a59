"""How soon a recipe reaches a validation loss: ours, release 1's and a tuned PyTorch peer's, in one process.

    python -m benchmarks.learning data.train=TEXT data.valid=TEXT data.tokenizer=google-bert/bert-base-uncased

It draws the three curves, and then takes each change back out of `speedrun` for a run of as many seconds. Every run
has the steps and the validation of `bert-engine pretrain`, and its seconds are those of metrics.jsonl.
"""

import argparse
import gc
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks import learning_peer
from benchmarks.timing import default_device, hardware, print_header, print_row
from engine.data.corpus import Corpus, prepare_corpus
from engine.runtime.engine import initialize
from engine.runtime.world import join_world
from engine.tasks import load_config
from engine.tasks.masked_lm.config import Config
from engine.tasks.masked_lm.task import MaskedLM, from_nothing
from engine.training import origin
from engine.training.architecture import with_architecture
from engine.training.resume import with_total_steps
from engine.training.run import on_this_device, repeatable
from engine.training.signals import StopRequests
from engine.training.steps import Stepper, Validator

_EIGHT_LAYERS = "model.hidden_size=512 model.heads=8 model.num_hidden_layers=8 model.max_position_embeddings=128"
_ROWS = "data.seq_length=128 train.batch_size=256 train.micro_batch_size=256"
_NO_DROPOUT = "model.attn_dropout_ratio=0 model.hidden_dropout_ratio=0"
# A shipped config's name, and what to change in it.
RECIPES = {
    "speedrun": "speedrun",
    "release-1": f"bert-base {_EIGHT_LAYERS} {_ROWS} {_NO_DROPOUT} engine.optimizer.lr=1e-3 train.steps=2700",
    "modernbert-adamw": (
        f"bert-base model.family=modernbert {_EIGHT_LAYERS} model.intermediate_size=1344 {_ROWS} data.mask_ratio=0.3 "
        "data.valid_mask_ratio=0.15 engine.optimizer.lr=1.5e-3 engine.schedule.warmup_ratio=0.05 train.steps=2000"
    ),
}
UNDONE = {
    "AdamW for Muon": "engine.optimizer.name=adamw engine.optimizer.lr=1.5e-3",
}
_TIMED_STEPS = 24


class Point(NamedTuple):
    step: int
    seconds: float
    loss: float


def configured(recipe: Sequence[str]) -> Config:
    config = load_config(recipe[0], recipe[1:])
    assert isinstance(config, Config)
    return with_architecture(on_this_device(config, join_world(config.engine.device)), None)


def train(config: Config, corpus: Corpus, stops: Sequence[int], validates: bool = True) -> list[Point]:
    """A run with no folder, and with a point after each of the steps in `stops`."""
    gc.collect()  # the graphs of the run before
    with origin.seeded(config.engine.seed):
        model = from_nothing(config, corpus)
    trainer = initialize(model, with_total_steps(config.engine, config.total_steps))
    trainer.owns_weights = True
    task, curve, seconds = MaskedLM(config, corpus, model.config), [], 0.0
    validator = Validator(model, trainer.world, trainer.evaluating, task.config.train.micro_batch_size)
    with repeatable(config), Stepper(task, trainer, StopRequests(trainer.world)).steps() as steps:
        started = time.perf_counter()
        for number, step in zip(range(1, max(stops) + 1), steps, strict=False):
            if number in stops:
                step.end.wait()
                seconds += time.perf_counter() - started
                loss = task.validate(validator).metrics["valid_loss"] if validates else step.report.result().loss
                curve.append(Point(number, seconds, loss))
                started = time.perf_counter()
    return curve


def lasting(config: Config, corpus: Corpus, seconds: float) -> Config:
    """With as many steps as take about so long."""
    first, last = train(config, corpus, [4, 4 + _TIMED_STEPS], validates=False)
    return config.updated({"train.steps": round(seconds * _TIMED_STEPS / (last.seconds - first.seconds))})


def evenly(steps: int, points: int) -> list[int]:
    return [steps * point // points for point in range(1, points + 1)]


def show(name: str, end: Point) -> None:
    print_row([name, f"{end.step:,}", f"{end.seconds:.1f}", f"{end.loss:.3f}"])


def draw(curves: dict[str, list[Point]], target: float, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot([point.seconds for point in curve], [point.loss for point in curve], ".-", label=name)
    axes.axhline(target, color="gray", linestyle=":")
    axes.set(xlabel="seconds in steps", ylabel="validation loss (nats)", xlim=0, title=hardware(default_device()))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--runs", nargs="*", choices=[*RECIPES, "peer"], default=["speedrun", "release-1", "peer"])
    parser.add_argument(
        "--changes", nargs="*", metavar="'KEY=VALUE ...'", help="to speedrun; default: undo each of its"
    )
    parser.add_argument("--seconds", type=float, help="for each of our runs, in place of its steps")
    parser.add_argument("--peer-steps", type=int, default=learning_peer.STEPS)
    parser.add_argument("--points", type=int, default=10, help="validations in a curve")
    parser.add_argument("--target", type=float, default=3.5, help="the loss that the chart marks")
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    options = parser.parse_args()

    def recipe(words: str, changes: str = "") -> Config:
        return configured([*words.split(), *options.overrides, *changes.split()])

    corpus, curves = prepare_corpus(recipe("speedrun").data, options.output), {}
    print(hardware(default_device()))
    print_header(["Recipe", "Steps", "Seconds", "Validation loss"])
    for name in options.runs:
        if name == "peer":
            curves[name] = [
                Point(*point) for point in learning_peer.train(corpus, evenly(options.peer_steps, options.points))
            ]
        else:
            config = recipe(RECIPES[name])
            config = lasting(config, corpus, options.seconds) if options.seconds else config
            curves[name] = train(config, corpus, evenly(config.total_steps, options.points))
        show(name, curves[name][-1])
    if curves:
        draw(curves, options.target, options.output / "learning.png")

    seconds = options.seconds or (curves["speedrun"][-1].seconds if "speedrun" in curves else None)
    for name, changes in (
        UNDONE.items() if options.changes is None else zip(options.changes, options.changes, strict=True)
    ):
        config = recipe("speedrun", changes)
        config = lasting(config, corpus, seconds) if seconds else config
        show(f"speedrun, {name}", train(config, corpus, [config.total_steps])[-1])


if __name__ == "__main__":
    main()
