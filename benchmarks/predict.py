"""`predict` from file to file beside a tuned forward pass alone, and one short text beside `pipeline`.

python -m benchmarks.predict --text FILE [--minilm NAME] [--bert NAME]

FILE has a paragraph a line, and is repeated until a job takes some seconds. The models are classifiers of two labels,
with the config and the tokenizer of each NAME, and random weights.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet
import torch
import transformers

import bert_engine
from benchmarks import packed_peers
from benchmarks.timing import Step, default_device, graphed, hardware, print_header, print_row
from bert_engine.inference.corpus.job import predict_files

LENGTH, SHORT_TEXT = 256, "I am still waiting on my card, where is it?"


class Case:
    """One model in one precision, with all that is timed ready to run."""

    def __init__(self, folder: Path, precision: str, paragraphs: list[str], tokens: int) -> None:
        self.model = model = bert_engine.load(
            folder, {"engine.precision": precision, "data.seq_length": LENGTH, "data.keep_columns": ["id"]}
        )
        examples = model.task.prepare([[text] for text in paragraphs])
        repeats = max(1, round(tokens / examples.tokens))
        self.tokens, self.stem = repeats * examples.tokens, folder / precision
        rows = [{"id": number, "text": text} for number, text in enumerate(paragraphs * repeats)]
        self.stem.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), self.stem.with_suffix(".parquet"))
        self.batches = [batch.to(model.device) for batch in model.predictor.batches(examples)[:-1][:16]]
        self.layers_alone()
        self.file_to_file(".parquet")

    def layers_alone(self) -> float:
        """Tokens a second, for batches that are on the device already."""
        tokens = sum(batch.real_tokens for batch in self.batches)
        return tokens / seconds(lambda: self.model.predictor.run(self.batches))

    def file_to_file(self, suffix: str) -> float:
        source, output = str(self.stem.with_suffix(suffix)), f"{self.stem}-scored{suffix}"
        with contextlib.redirect_stderr(io.StringIO()):
            return self.tokens / seconds(lambda: predict_files(self.model, [source], output), times=1)


def seconds(action: Step, times: int = 3) -> float:
    """The median of some calls, each until the GPU has finished."""
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        action()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def save_classifier(source: str, folder: Path) -> Path:
    with default_device():
        config = transformers.AutoConfig.from_pretrained(source)
        transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def tuned_peer(folder: Path, lengths: list[int]) -> Callable[[], float]:
    """Returns what measures the tokens a second of a packed, compiled forward in bf16, in a CUDA graph."""
    with torch.device("cuda"):
        model = packed_peers.BertClassifier(transformers.AutoConfig.from_pretrained(folder), 2).bfloat16().eval()
        batch = packed_peers.Packed.random(lengths)
    for layer in model.layers:
        layer.compile(dynamic=False)
    with torch.no_grad():
        step = graphed(lambda: model(batch))
    return lambda: 16 * sum(lengths) / seconds(lambda: [step() for _ in range(16)])


def one_text(folder: Path) -> Callable[[], tuple[float, float]]:
    """Returns what measures the milliseconds of `pipeline` and of ours, both as they come."""
    pipeline = transformers.pipeline("text-classification", str(folder), device=default_device())
    model = bert_engine.load(folder)
    calls: list[Step] = [lambda: pipeline(SHORT_TEXT), lambda: model.predict([SHORT_TEXT])]
    for call in calls:
        seconds(call, 5)
    return lambda: (1000 * seconds(calls[0], 40), 1000 * seconds(calls[1], 40))


def main(before_timing: Callable[[], object] = lambda: None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--minilm", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--bert", default="google-bert/bert-base-uncased")
    options = parser.parse_args()
    paragraphs = options.text.read_text(encoding="utf-8").splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        small, base = (save_classifier(getattr(options, name), Path(scratch, name)) for name in ("minilm", "bert"))
        cases = {
            "MiniLM-L6": Case(small, "bf16", paragraphs, 40_000_000),
            "BERT-base": Case(base, "bf16", paragraphs, 8_000_000),
            "BERT-base in FP8": Case(base, "fp8", paragraphs, 8_000_000),
        }
        lengths = cases["BERT-base"].batches[0]["cu_seqlens"].diff().tolist()
        peers = {folder: tuned_peer(folder, lengths) for folder in (small, base)}
        short = {"MiniLM-L6": one_text(small), "BERT-base": one_text(base)}
        before_timing()
        print(hardware(default_device()))
        print_header(["Million tokens/s", "Tuned forward", "Our forward", "Parquet", "JSON Lines", "Over the peer"])
        for name, case in cases.items():
            peer, files = peers[case.stem.parent](), [case.file_to_file(suffix) for suffix in (".parquet", ".jsonl")]
            rates = (f"{rate / 1e6:.2f}" for rate in (peer, case.layers_alone(), *files))
            print_row([name, *rates, ", ".join(f"{rate / peer:.2f}x" for rate in files)])
        print_header(["One short text, ms", "pipeline", "bert-engine", "Share"])
        for name, measure in short.items():
            theirs, ours = measure()
            print_row([name, f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.2f}"])


if __name__ == "__main__":
    main()
