"""Three epochs of BERT-base on Banking77, with random weights, from the command's start to the saved model.

python -m benchmarks.whole_run --banking77 FOLDER [--baseline CHECKOUT]
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import tasks_peers
from benchmarks.tasks import Bench, Ours
from benchmarks.timing import default_device, hardware, print_header, print_row, python_seconds

BATCH = 32
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", "1", "--master-addr", "127.0.0.1")
PROGRAMS = {
    "first": "bert-engine, a tokenizer's first use on the machine",
    "ours": "bert-engine",
    "torchrun": "bert-engine under torchrun, with one process",
    "baseline": "the baseline",
    "trainer": "`Trainer`",
}


def measure(bench: Bench, program: str) -> list[float]:
    """Returns the command's seconds and, from a run's log, those in its steps and a step's milliseconds."""
    model, output = bench.model("bert"), bench.new_path()
    if program == "trainer":
        return [python_seconds("-m", tasks_peers.__name__, model, bench.train, output)]
    if program == "first":
        (model / "chat_template.jinja").write_text(str(time.time()))
    keys = [f"model.init_from={model}", f"data.train={bench.train.resolve()}", "data.label_column=category"]
    command = [*(TORCHRUN if program == "torchrun" else ()), "-m", "bert_engine", "finetune", "classify", *keys]
    whole = python_seconds(
        *command, f"output={output}", checkout=bench.options.baseline if program == "baseline" else None
    )
    steps = Ours.read(output)
    shutil.rmtree(output)
    return [whole, steps.seconds, 1000 * BATCH / steps.steady]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--banking77", type=Path, required=True)
    parser.add_argument("--bert", default="google-bert/bert-base-uncased", help="its config and tokenizer")
    parser.add_argument("--baseline", type=Path, help="a checkout of release 0.2, already built, to time as well")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    programs = [name for name in options.programs if name != "baseline" or options.baseline]
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        rounds = [{name: measure(bench, name) for name in programs} for _ in range(options.rounds)]
    print(f"{hardware(default_device())}\n")
    print_header(["Program", "Seconds", "In steps", "A step, ms"])
    for name in programs:
        columns = zip(*(one[name] for one in rounds), strict=True)
        print_row([PROGRAMS[name], *(f"{statistics.median(column):.2f}" for column in columns)])


if __name__ == "__main__":
    main()
