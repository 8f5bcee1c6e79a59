"""Times `predict` of 1,000 short texts from the command's start, beside transformers' `pipeline` and a bare torch.

python -m benchmarks.start_up CLASSIFIER [--rounds 3] [--baseline CHECKOUT]
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.timing import python_seconds

TORCH_ALONE = "import torch; torch.ones(1, device='cuda' if torch.cuda.is_available() else 'cpu').item()"
PIPELINE = """
import json, sys, transformers
texts = [json.loads(line)["text"] for line in open(sys.argv[2])]
json.dump(transformers.pipeline("text-classification", sys.argv[1])(texts, batch_size=256), open(sys.argv[3], "w"))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="the folder of a classifier of texts")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", type=Path, help="a checkout of release 0.2, already built, to time as well")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, texts, output = (Path(scratch, name) for name in ("model", "texts.jsonl", "answers.jsonl"))
        shutil.copytree(arguments.model, model)
        texts.write_text("".join(json.dumps({"text": f"Where is my card number {n}?"}) + "\n" for n in range(1000)))
        predict = ("-m", "bert_engine", "predict", model, texts, "--output", output)

        def with_a_new_tokenizer() -> float:
            (model / "chat_template.jinja").write_text(str(time.time()))
            return python_seconds(*predict)

        cases: dict[str, Callable[[], float]] = {
            "predict, a tokenizer's first use on the machine": with_a_new_tokenizer,
            "predict": lambda: python_seconds(*predict),
            "torch, imported and started": lambda: python_seconds("-c", TORCH_ALONE),
            "transformers' pipeline": lambda: python_seconds("-c", PIPELINE, model, texts, output),
        }
        if arguments.baseline:
            cases["predict of the baseline"] = lambda: python_seconds(*predict, checkout=arguments.baseline)
        python_seconds(*predict)  # The extension is built, and the files are in the page cache.
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(arguments.rounds):
            for name, case in cases.items():
                times[name].append(case())
                print(f"{name}: {times[name][-1]:.2f} s; median {statistics.median(times[name]):.2f} s", flush=True)


if __name__ == "__main__":
    main()
