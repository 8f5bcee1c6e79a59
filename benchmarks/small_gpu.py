"""Trains Qwen3-0.6B with LoRA and gradient caching in the memory of a smaller GPU, on random weights.

python -m benchmarks.small_gpu --banking77 FOLDER [--gib 15]

A card of 16 GB leaves torch about 15 GiB. torch's allocator is held to that, and the run is told that size.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks.masked_lm import release_memory
from benchmarks.tasks import Bench
from benchmarks.timing import default_device, hardware

SETTINGS = {"train.batch_size": 128, "train.steps": 8, "train.log_every": 1, "data.seq_length": 512}
SETTINGS |= {"model.lora.rank": 16}


@contextmanager
def limited_to(size: int) -> Iterator[None]:
    real = torch.cuda.get_device_properties(0)
    torch.cuda.set_per_process_memory_fraction(size / real.total_memory)
    small = SimpleNamespace(**{name: getattr(real, name) for name in dir(real) if not name.startswith("_")})
    small.total_memory = size
    with (
        mock.patch.object(torch.cuda, "get_device_properties", return_value=small),
        mock.patch.object(torch.cuda, "mem_get_info", lambda *_: (size - torch.cuda.memory_reserved(), size)),
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--banking77", type=Path, required=True)
    parser.add_argument("--bert", default="google-bert/bert-base-uncased", help="its tokenizer")
    parser.add_argument("--gib", type=float, default=15)
    options, draw = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        words = [word for text, _ in bench.rows for word in text.split() if word.isalpha()]
        rows = [[" ".join(draw.choices(words, k=k)) for k in (20, draw.randint(200, 500))] for _ in range(1500)]
        bench.model("qwen")
        release_memory()
        with limited_to(int(options.gib * 2**30)):
            bench.ours("embed", "qwen", bench.table(["anchor", "positive"], rows), SETTINGS)
    allocated, reserved = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    print(f"{hardware(default_device())}: at most {allocated:.1f} GiB allocated, and {reserved:.1f} reserved")


if __name__ == "__main__":
    main()
