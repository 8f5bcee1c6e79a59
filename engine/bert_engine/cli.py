"""The `bert-engine` command. Each subcommand imports what it needs, so that help and config errors come at once."""

import argparse
import errno
import gc
import io
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from bert_engine.support.errors import UserError, printable
from bert_engine.support.resources import shipped

if TYPE_CHECKING:
    from bert_engine.config.run import RunConfig

_PRINT_THEIR_RESULT = ("evaluate", "export", "fill-mask", "build", "doctor")


def program() -> int:
    """`main`, as a whole process. Full collections, in the imports and at the exit, would take a second for nothing."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        return main()
    finally:
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    # argparse closes a list of positional arguments at the first flag, so it does not know KEY=VALUE after one.
    if rest and ("overrides" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.overrides = [*getattr(options, "overrides", ()), *rest]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names and tokens may lie outside the locale.
    if _is_left_to_another_process(options.command):
        return 0
    try:
        code = options.run(options) or 0
        if sys.stdout and options.command in _PRINT_THEIR_RESULT:
            sys.stdout.flush()
        return code
    except UserError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:  # That of a library's own write, or of the standard output.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        return _fail(f"cannot write{f' {printable(error.filename)}' if error.filename else ''}: {error.strerror}", 1)
    finally:
        _drop_what_nobody_reads()


def _is_left_to_another_process(command: str) -> bool:
    """Under torchrun, a command that cannot share its work runs in the first process, of all or of each machine."""
    ranks = dict.fromkeys(("evaluate", "export", "fill-mask", "mine"), "RANK")
    ranks |= dict.fromkeys(("prepare", "build", "doctor"), "LOCAL_RANK")
    return "TORCHELASTIC_RUN_ID" in os.environ and command in ranks and os.environ.get(ranks[command], "0") != "0"


def _fail(message: str, code: int) -> int:
    with suppress(OSError):
        print(f"bert-engine: {message}", file=sys.stderr, flush=True)
    return code


def _drop_what_nobody_reads() -> None:
    """Python would try to write it again at its exit, and end with an error and another exit code."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _preloading_for(config: "RunConfig") -> AbstractContextManager[None]:
    """Starts what can be done beside the import of torch."""
    from bert_engine.data.tokenizers.preloading import preloading
    from bert_engine.support.machine import start_cuda_driver

    if config.engine.device != "cpu":
        start_cuda_driver()
    return preloading(config.data.tokenizer or config.model.init_from, config.task.name == "masked_lm", saves=True)


def _train(options: argparse.Namespace) -> int:
    from bert_engine.tasks import load_config

    config = load_config(options.config, options.overrides, needs_task=options.command == "finetune")
    with _preloading_for(config):
        from bert_engine.training.run import run
        from bert_engine.training.signals import Stopped

    try:
        run(config)
    except Stopped as stop:
        return stop.exit_code
    return 0


def _sweep(options: argparse.Namespace) -> int:
    from bert_engine.training.sweep.grid import plan_trials

    trials = plan_trials(options.config, options.overrides, options.tries, options.folds)
    with _preloading_for(trials[0].config):
        from bert_engine.training.signals import Stopped
        from bert_engine.training.sweep.job import sweep

    try:
        sweep(trials)
    except Stopped as stop:
        return stop.exit_code
    return 0


def _prepare(options: argparse.Namespace) -> None:
    from bert_engine.tasks import load_config

    config = load_config(options.config, options.overrides)

    from bert_engine.training.prepare import prepare

    prepare(config)


def _evaluate(options: argparse.Namespace) -> None:
    from bert_engine.config.files import parse_overrides
    from bert_engine.data.tokenizers.preloading import preloading

    with preloading(options.model):
        from bert_engine.inference.model import Model

    scores = Model(options.model, parse_overrides(options.overrides), ["evaluate"]).score(options.file, options.output)
    print(*scores.details, json.dumps(scores.metrics), sep="\n")


def _predict(options: argparse.Namespace) -> None:
    from bert_engine.config.files import parse_overrides
    from bert_engine.data.tokenizers.preloading import preloading

    with preloading(options.model):
        from bert_engine.inference.corpus.job import predict_files
        from bert_engine.inference.model import Model

    # A path such as year=2024/a.parquet is no key.
    keys = [word for word in options.overrides if re.match(r"\s*\w+\.[\w.]+\s*=", word) and not os.path.exists(word)]
    files = [options.file, *(word for word in options.overrides if word not in keys)]
    predict_files(Model(options.model, parse_overrides(keys), ["predict"]), files, options.output)


def _mine(options: argparse.Namespace) -> None:
    from bert_engine.config.files import parse_overrides
    from bert_engine.inference.mining.job import mine

    mine(options.model, options.data, options.output, parse_overrides(options.overrides))


def _export(options: argparse.Namespace) -> None:
    from bert_engine.training.export import export
    from bert_engine.training.onnx_export import export_onnx

    print((export_onnx if options.format == "onnx" else export)(options.folder, options.step, options.output))


def _fill_mask(options: argparse.Namespace) -> None:
    from bert_engine.inference.fill_mask import fill_mask
    from bert_engine.training.export import as_model

    with as_model(options.model) as model:
        for line in fill_mask(model, options.texts, options.top):
            print(printable(line))


def _build(options: argparse.Namespace) -> None:
    from bert_engine.data.tokenizers.fast.library import build_library
    from bert_engine.native.build import build
    from bert_engine.native.target import Target

    print(build(Target.named(options.arch) if options.arch else Target.of_this_machine()))
    build_library()


def _doctor(_: argparse.Namespace) -> int:
    from bert_engine.native.doctor import doctor

    return doctor()


def _path(text: str) -> Path:
    """A shell leaves the ~ of --output=~/a as it is."""
    return Path(os.path.expanduser(text))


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
        subparser.set_defaults(run=run, command=name)
        return subparser

    names = ", ".join(sorted(path.stem for path in shipped("configs").glob("*.yaml")))
    for with_config in (
        command("pretrain", _train, "train a model on text, or go on from the last checkpoint"),
        command("finetune", _train, "train a model for classes, tags, answers or search, or go on likewise"),
        command("prepare", _prepare, "only fetch what a run needs, and tokenize its pretraining text"),
        sweep := command("sweep", _sweep, "make a run for each combination of some values, and rank them"),
    ):
        with_config.add_argument("config", metavar="CONFIG", help=f"a YAML file, or one of {names}")
        with_config.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in train.steps=200")
    sweep.add_argument("--try", dest="tries", action="append", default=[], metavar="KEY=[A,B]", help="may be repeated")
    sweep.add_argument("--folds", type=_positive, metavar="N", help="cross-validate each combination")

    evaluate = command("evaluate", _evaluate, "score a model on a file; the last line is JSON")
    predict = command("predict", _predict, "write a model's result for each row of some files")
    for with_file in (evaluate, predict):
        with_file.add_argument("model", metavar="FOLDER", help="a run's output, a model, or a Hugging Face name")
        with_file.add_argument("file", metavar="FILE", help="in any form that data.train takes")
    evaluate.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in data.text_column=q")
    evaluate.add_argument("--output", type=_path, metavar="FOLDER", help="for the scores by class, and the mistakes")
    predict.add_argument("overrides", metavar="FILE|KEY=VALUE", nargs="*", default=[], help="more files, and keys")
    predict.add_argument(
        "--output", required=True, metavar="OUT", help="a .jsonl, .csv, .parquet or .npy file, or FOLDER/ for one each"
    )

    mine = command("mine", _mine, "find hard negatives for pairs, or for the judged queries of a corpus")
    mine.add_argument("model", metavar="FOLDER", help="an embedder: a run's output, a model, or a Hugging Face name")
    mine.add_argument("data", metavar="DATA", help="pairs in any form that data.train takes, or a corpus")
    mine.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in task.negatives=5")
    mine.add_argument("--output", type=_path, required=True, metavar="OUT", help="a .jsonl file")

    export = command("export", _export, "write a run's model for Hugging Face or as ONNX, and print its path")
    export.add_argument("folder", metavar="RUN", type=_path, help="a run's output folder")
    export.add_argument("--step", type=int, metavar="N", help="default: that of the model that the run keeps")
    export.add_argument("--output", type=_path, metavar="FOLDER", help="default: RUN/model-N, or RUN/onnx")
    export.add_argument("--format", choices=("safetensors", "onnx"), default="safetensors", help="default: safetensors")

    fill_mask = command("fill-mask", _fill_mask, "show a model's guesses for each [MASK]")
    fill_mask.add_argument("model", metavar="FOLDER", help="a model, a run, a checkpoint, or a Hugging Face name")
    fill_mask.add_argument("texts", metavar="TEXT", nargs="+", help="as in 'Paris is the [MASK] of France.'")
    fill_mask.add_argument("--top", type=_positive, default=5, metavar="N", help="guesses a mask (default: 5)")

    build = command("build", _build, "build the extension ahead of its first use, and print its path")
    build.add_argument("--arch", nargs="+", action="extend", help="as in sm_90; default: this machine's GPUs, if any")
    command("doctor", _doctor, "say what was found on this machine, and how to mend what is missing")
    return parser
