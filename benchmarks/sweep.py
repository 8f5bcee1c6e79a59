"""Times a sweep of 12 runs beside one run of transformers' Trainer, each from its command's start to its end.

python -m benchmarks.sweep MODEL TRAIN.csv
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.timing import python_seconds

TRIES = ["engine.optimizer.lr=[3e-5,5e-5,1e-4,2e-4]", "engine.seed=[0,1,2]"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("train", type=Path, help="a CSV of text and label")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        keys = [f"model.init_from={options.model}", f"data.train={options.train}", f"output={scratch}/sweep"]
        ours = python_seconds("-m", "bert_engine", "sweep", "classify", *keys, *(f"--try={one}" for one in TRIES))
        peer = python_seconds("-m", "benchmarks.tasks_peers", options.model, options.train, f"{scratch}/trainer")
    print(f"12 runs of a sweep: {ours:.1f} s. One run of Trainer: {peer:.1f} s. The sweep costs {ours / peer:.2f} runs")


if __name__ == "__main__":
    main()
