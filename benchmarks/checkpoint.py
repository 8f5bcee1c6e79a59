"""How long a run on a GPU stands still at a checkpoint: python -m benchmarks.checkpoint [--folder PLACE]"""

import argparse
import contextlib
import io
import random
import string
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import bert_engine
from benchmarks.timing import default_device, hardware
from bert_engine.training.checkpoints.saver import Saver
from bert_engine.training.loop import Loop


def write_corpus(folder: Path) -> dict[str, Path]:
    words = list(string.ascii_lowercase)
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    (folder / "train.txt").write_text("\n".join(" ".join(random.choices(words, k=500)) for _ in range(400)))
    return {"data.train": folder / "train.txt", "data.tokenizer": folder / "vocab.txt"}


def timed(owner: type, name: str, seconds: list[float], device: torch.device | None) -> Any:
    """Patches a method to note its time, from when `device` has nothing left to do."""
    original = getattr(owner, name)

    def method(*arguments: Any, **options: Any) -> None:
        if device and device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        original(*arguments, **options)
        seconds.append(time.perf_counter() - start)

    return mock.patch.object(owner, name, method)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to write to")
    parser.add_argument("--layers", type=int, default=24, help="of width 1024")
    parser.add_argument("--every", type=int, default=100, help="steps, which must outlast a write")
    options, device = parser.parse_args(), default_device()
    pauses, writes = list[float](), list[float]()
    settings = {"model.num_hidden_layers": options.layers, "data.seq_length": 512, "train.batch_size": 32}
    settings |= {"train.steps": 2 * options.every + 1, "train.checkpoint_every": options.every}
    settings |= {"train.keep_checkpoints": 1, "train.valid_every": 10**6}
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        timed(Loop, "_save", pauses, device),
        timed(Saver, "_write", writes, None),
        contextlib.redirect_stdout(said := io.StringIO()),
    ):
        bert_engine.train("bert-large", {**settings, **write_corpus(Path(folder)), "output": Path(folder) / "run"})
    print(hardware(device))
    print(next(line for line in said.getvalue().splitlines() if "parameters" in line))
    for pause, write in zip(pauses[:2], writes, strict=False):
        print(f"Training stood still for {pause:.3f} s, and the write beside it took {write:.1f} s")


if __name__ == "__main__":
    main()
