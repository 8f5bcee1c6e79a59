"""A fine-tuning step on 32 of Banking77's texts, beside an expert's packed and compiled step. Both replay CUDA graphs.

python -m benchmarks.short_step --banking77 FOLDER

Ours is a step of the `finetune` command, on the file's real batches. The peer repeats one batch of the mean size.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks import packed_peers
from benchmarks.tasks import Bench
from benchmarks.timing import Step, compare, hardware, print_header, print_row

BATCH, SHORTEST = 32, 6
MODELS = {
    "bert": ("BERT-base", "google-bert/bert-base-uncased"),
    "modernbert": ("ModernBERT-base", "answerdotai/ModernBERT-base"),
    "minilm": ("MiniLM-L6", "sentence-transformers/all-MiniLM-L6-v2"),
}


def our_ms(bench: Bench, model: str, steps: int = 600) -> float:
    """Returns the median over the lines of a run's log."""
    file = bench.table(["text", "label"], bench.rows)
    return 1000 * BATCH / bench.ours("classify", model, file, {"train.steps": steps}).steady


def peer_step(bench: Bench, model: str) -> Step:
    source = getattr(bench.options, model)
    ids = transformers.AutoTokenizer.from_pretrained(source)([text for text, _ in bench.rows])["input_ids"]
    mean = round(statistics.mean(map(len, ids)))
    lengths = torch.linspace(SHORTEST, 2 * mean - SHORTEST, BATCH).round().int().tolist()
    classes = len({label for _, label in bench.rows})
    return packed_peers.training_step(transformers.AutoConfig.from_pretrained(source), lengths, classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking77", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    for model, (_, source) in MODELS.items():
        parser.add_argument(f"--{model}", default=source, help="its config and tokenizer")
    options, gpu = parser.parse_args(), torch.device("cuda")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(f"{hardware(gpu)}\n")
    print_header(["Model", "bert-engine, ms", "tuned `torch.compile`, ms", "Lead"])
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        for model in options.models:
            ours, peer = our_ms(bench, model), compare({"peer": peer_step(bench, model)}, gpu)["peer"]
            print_row([MODELS[model][0], f"{ours:.2f}", f"{peer:.2f}", f"{peer / ours:.2f}x"])


if __name__ == "__main__":
    main()
