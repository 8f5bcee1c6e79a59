"""The `bert-engine` command. Each subcommand imports what it needs, so that help and config errors come at once."""

import argparse
import io
import json
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from engine.errors import UserError
from engine.resources import shipped

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names and tokens may lie outside the locale.
    try:
        return options.run(options) or 0
    except UserError as error:
        print(f"bert-engine: {error}", file=sys.stderr, flush=True)
        return 1
    except KeyboardInterrupt:
        print("bert-engine: interrupted", file=sys.stderr, flush=True)
        return _INTERRUPTED


def _pretrain(options: argparse.Namespace) -> int:
    from engine.tasks import load_config

    config = load_config(options.config, options.overrides)

    from engine.tasks import task_named
    from engine.training.run import run
    from engine.training.signals import Stopped

    try:
        run(task_named(config.task.name), config)
    except Stopped as stop:
        return stop.exit_code
    return 0


def _prepare(options: argparse.Namespace) -> None:
    from engine.tasks import load_config

    config = load_config(options.config, options.overrides)

    from engine.data.corpus import prepare_corpus

    corpus = prepare_corpus(
        config.data, config.output, default_tokenizer=config.model.init_from, report=print, show_progress=True
    )
    print(json.dumps({"documents": corpus.train.documents, "tokens": corpus.train.tokens}))


def _export(options: argparse.Namespace) -> None:
    from engine.tasks import task_named
    from engine.training.export import export

    print(export(task_named, options.folder, options.step, options.output))


def _fill_mask(options: argparse.Namespace) -> None:
    from engine.tasks.masked_lm.fill_mask import fill_mask

    for line in fill_mask(options.model, options.texts, options.top):
        print(line)


def _build(options: argparse.Namespace) -> None:
    from engine.native.build import build
    from engine.native.target import Target

    print(build(Target.named(options.arch) if options.arch else Target.of_this_machine()))


def _doctor(_: argparse.Namespace) -> int:
    from engine.native.doctor import doctor

    return doctor()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0; got {text}")
    return int(text)


def _version() -> str:
    try:
        return metadata.version("bert-engine")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bert-engine", description="Trains BERT-style encoders, fast.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    names = ", ".join(sorted(path.stem for path in shipped("configs").glob("*.yaml")))
    for with_config in (
        command("pretrain", _pretrain, "train a model, or go on from the last checkpoint"),
        command("prepare", _prepare, "only tokenize a run's text"),
    ):
        with_config.add_argument("config", metavar="CONFIG", help=f"a YAML file, or one of {names}")
        with_config.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in train.steps=200")

    export = command("export", _export, "write a Hugging Face folder from a checkpoint, and print its path")
    export.add_argument("folder", metavar="RUN", type=Path, help="a run's output folder")
    export.add_argument("--step", type=int, metavar="N", help="default: the last that is kept")
    export.add_argument("--output", type=Path, metavar="FOLDER", help="default: RUN/model-N")

    fill_mask = command("fill-mask", _fill_mask, "show a model's guesses for each [MASK]")
    fill_mask.add_argument("model", metavar="FOLDER", help="a model, a run's output, or a Hugging Face name")
    fill_mask.add_argument("texts", metavar="TEXT", nargs="+", help="as in 'Paris is the [MASK] of France.'")
    fill_mask.add_argument("--top", type=_positive, default=5, metavar="N", help="guesses a mask (default: 5)")

    build = command("build", _build, "build the extension ahead of its first use, and print its path")
    build.add_argument("--arch", nargs="+", action="extend", help="as in sm_90; default: this machine's GPUs, if any")
    command("doctor", _doctor, "say what was found on this machine, and how to mend what is missing")
    return parser
