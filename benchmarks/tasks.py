"""Fine-tuning and `predict` beside Trainer and sentence-transformers, with random weights at base size.

python -m benchmarks.tasks --banking77 FOLDER [--rows bert modernbert ...]

FOLDER holds Banking77's train.csv. Our figures are those of a run's own metrics.jsonl. A peer's short run
repeats a few batches, so that the plans which its attention makes for each new length are not timed.
"""

import argparse
import contextlib
import csv
import functools
import gc
import io
import itertools
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import bert_engine
from benchmarks import tasks_peers as peers
from benchmarks.families import DEBERTA_BASE, QWEN
from benchmarks.timing import default_device, hardware, print_header, print_row
from bert_engine.inference.corpus.job import predict_files
from bert_engine.inference.model import Model

_WITH_BERTS_TOKENIZER = {"deberta": DEBERTA_BASE, "qwen": QWEN}


class Ours(NamedTuple):
    steady: float  # examples a second: the median of the log's lines
    whole: float  # over all steps, graph capture included
    seconds: float
    gib: float

    @classmethod
    def read(cls, output: Path) -> "Ours":
        lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
        records = [record for record in lines if "examples_per_second" in record]
        spans = [end - start for start, end in itertools.pairwise([0, *(record["seconds"] for record in records)])]
        rates = [record["examples_per_second"] for record in records]
        examples = sum(rate * span for rate, span in zip(rates, spans, strict=True))
        return cls(statistics.median(rates), examples / sum(spans), sum(spans), records[-1]["memory_gib"])


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.train = options, scratch, options.banking77 / "train.csv"
        self.rows = peers.read_csv(self.train)
        self._numbers = itertools.count()
        self.model = functools.cache(self._save_model)

    def _save_model(self, family: str) -> Path:
        source, folder = getattr(self.options, family, self.options.bert), self.scratch / family
        configs, own = transformers.AutoConfig, _WITH_BERTS_TOKENIZER.get(family)
        with default_device():
            model = transformers.AutoModel.from_config(
                configs.for_model(**own) if own else configs.from_pretrained(source)
            )
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
        return folder

    def new_path(self, suffix: str = "") -> Path:
        return self.scratch / f"{next(self._numbers)}{suffix}"

    def table(self, header: Sequence[str], rows: peers.Rows) -> Path:
        with (path := self.new_path(".csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows])
        return path

    def ours(self, task: str, family: str, file: Path, settings: Mapping[str, Any]) -> Ours:
        usual = {"model.init_from": str(self.model(family)), "data.train": file, "output": self.new_path()}
        with _alone():
            result = bert_engine.train(
                task, {**usual, "train.valid_every": 10**6, "train.keep_best": False, **settings}
            )
        found = Ours.read(result.output)
        shutil.rmtree(result.output)
        return found

    def classes(self, name: str, family: str, rows: peers.Rows, steps: int, rank: int = 0) -> None:
        lora = {"model.lora.rank": rank} if rank else {}
        ours = self.ours("classify", family, self.table(["text", "label"], rows), {"train.steps": steps, **lora})
        with _alone():
            peer = peers.classify(self.model(family), rows, peers.Recipe(steps=24, repeats=True), self.new_path(), rank)
        _compare(name, 32 / peer.step_seconds, ours)

    def pairs(self, name: str, family: str, batch_size: int, rank: int = 0) -> None:
        """Each question with the next, which has the same intent."""
        from benchmarks.search_peers import embedder_step

        rows = [(first, second) for (first, _), (second, _) in itertools.pairwise(self.rows)]
        lora = {"model.lora.rank": rank} if rank else {}
        settings = {"train.batch_size": batch_size, "train.steps": 70, "task.pooling": "mean", **lora}
        ours = self.ours("embed", family, self.table(["anchor", "positive"], rows), settings)
        with _alone():
            seconds = embedder_step(self.model(family), rows, batch_size, 12, self.new_path(), rank)
        _compare(name, batch_size / seconds, ours)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Quiet, and with nothing left in memory by the run before."""
    gc.collect()
    if torch.cuda.is_available():
        torch._C._cuda_clearCublasWorkspaces()  # 32 MiB for each stream that a run has used
        torch.cuda.reset_peak_memory_stats()
    with contextlib.redirect_stdout(io.StringIO()):
        yield


def _compare(name: str, peer: float, ours: Ours) -> None:
    note = f"{ours.whole / peer:.1f}x with graph capture; {ours.gib:.2f} GiB"
    print_row([f"{name}, examples/s", f"{peer:,.0f}", f"{ours.steady:,.0f}", f"{ours.steady / peer:.1f}x", note])


def modernbert(bench: Bench) -> None:
    bench.classes("Banking77, ModernBERT-base", "modernbert", bench.rows, 150)


def bert(bench: Bench) -> None:
    bench.classes("Banking77, BERT-base", "bert", bench.rows, 150)


def deberta(bench: Bench) -> None:
    bench.classes("Banking77, DeBERTa-v3-base", "deberta", bench.rows, 150)


def qwen(bench: Bench) -> None:
    """Both sides pool by the mean, as sentence-transformers does with this model."""
    bench.pairs("Pairs of questions, batch 64, Qwen3-0.6B, LoRA of rank 16", "qwen", 64, rank=16)


def lora(bench: Bench) -> None:
    bench.classes("Banking77, BERT-base, LoRA of rank 16", "bert", bench.rows, 150, rank=16)


def long(bench: Bench) -> None:
    draw, tokenizer = random.Random(0), transformers.AutoTokenizer.from_pretrained(bench.model("bert"))
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    rows = [(" ".join(draw.choices(words, k=draw.randint(62, 510))), draw.choice("ab")) for _ in range(1500)]
    bench.classes("Texts of 64 to 512 tokens, BERT-base", "bert", rows, 70)


def pairs(bench: Bench) -> None:
    bench.pairs("Pairs of questions, batch 256, BERT-base", "bert", 256)


def predict(bench: Bench) -> None:
    """From the loaded model on. Ours reads a CSV and writes a .npy file, and the peer takes and gives memory."""
    from sentence_transformers import SentenceTransformer

    texts, model = [text for text, _ in bench.rows], str(bench.model("bert"))
    file, inference = bench.table(["text"], [[text] for text in texts]), Model(model, {})
    peer = SentenceTransformer(model, model_kwargs={"dtype": torch.bfloat16})
    ours = min(_seconds(lambda: predict_files(inference, [str(file)], str(bench.new_path(".npy")))) for _ in range(3))
    large, usual = (
        min(_seconds(functools.partial(peer.encode, texts, batch_size=size)) for _ in range(2)) for size in (256, 32)
    )
    rates = [f"{len(texts) / seconds:,.0f}" for seconds in (usual, ours)]
    print_row(["Embedding questions, texts/s", *rates, f"{usual / ours:.1f}x", f"{large / ours:.1f}x at batch 256"])


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class Ran(NamedTuple):
    cpu_seconds: float
    memory: float


# A child's peak memory starts from its parent's, so the parent must be small.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", *sys.argv[1:]], stdout=sys.stderr, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def _command(*arguments: object) -> Ran:
    done = subprocess.run([sys.executable, "-c", _LAUNCHER, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Ran(*map(float, done.stdout.split()))


def cpu(bench: Bench) -> None:
    """In CPU-seconds on one thread, which other programs on the machine disturb least."""
    from bert_engine.training.steps import Stepper

    torch.set_num_threads(1)
    steps, ends, learn = bench.options.cpu_steps, [], Stepper.learn

    def timed(*arguments: Any, **options: Any) -> Any:
        report = learn(*arguments, **options)
        ends.append(time.process_time())
        return report

    valid = {"data.valid": bench.table(["text", "label"], bench.rows[:8]), "engine.device": "cpu"}
    Stepper.learn = timed  # type: ignore[method-assign]
    bench.ours("classify", "bert", bench.table(["text", "label"], bench.rows), {"train.steps": steps, **valid})
    Stepper.learn = learn  # type: ignore[method-assign]
    recipe = peers.Recipe(steps=steps)
    peer = peers.classify(
        bench.model("bert"), bench.rows, recipe, bench.new_path(), clock=time.process_time
    ).step_seconds
    ours = peers.median_step(ends)
    print_row(
        ["Banking77 on the CPU, examples/CPU-s", f"{32 / peer:.1f}", f"{32 / ours:.1f}", f"{peer / ours:.1f}x", ""]
    )


def scaling(bench: Bench) -> None:
    """Whole commands, on a tenth of the rows and on all, with a model so small that the rest shows."""
    source, model = bench.options.bert, bench.new_path()
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "intermediate_size": 32, "num_hidden_layers": 1}
    transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(source, **sizes)).save_pretrained(model)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(model)
    used: dict[str, list[Ran]] = {"finetune": [], "predict": []}
    for copies in (1, 10):
        file, run = bench.table(["text", "label"], bench.rows * copies), bench.new_path()
        keys = [f"model.init_from={model}", f"data.train={file}", "train.epochs=1", f"output={run}"]
        used["finetune"].append(_command("bert_engine", "finetune", "classify", *keys))
        used["predict"].append(_command("bert_engine", "predict", run, file, "--output", bench.new_path(".jsonl")))
    for name, (few, many) in used.items():
        cells = [f"{few.cpu_seconds:.1f}", f"{many.cpu_seconds:.1f}", f"{many.cpu_seconds / few.cpu_seconds:.1f}x"]
        note = f"{many.memory / few.memory:.2f}x the memory"
        print_row([f"`{name}` on {len(bench.rows):,} rows and on ten times as many, CPU-s", *cells, note])


GPU_ROWS = (modernbert, bert, lora, long, pairs, deberta, qwen, predict)
ROWS = {row.__name__: row for row in (*GPU_ROWS, cpu, scaling)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking77", type=Path, required=True)
    parser.add_argument("--bert", default="google-bert/bert-base-uncased", help="its config and tokenizer")
    parser.add_argument("--modernbert", default="answerdotai/ModernBERT-base", help="its config and tokenizer")
    usual = [row.__name__ for row in GPU_ROWS] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=usual)
    parser.add_argument("--cpu-steps", type=int, default=12)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(hardware(default_device()) + "\n")
    print_header(["", "Peer", "Ours", "Ratio", ""])
    with tempfile.TemporaryDirectory() as scratch:
        bench, failures = Bench(options, Path(scratch)), 0
        for name in options.rows:
            try:
                ROWS[name](bench)
            except Exception:  # The other rows are still worth having.
                traceback.print_exc()
                failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main())
