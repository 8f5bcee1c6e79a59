"""A whole training step of ModernBERT on a GPU beside the peers, with 30% masked and no dropout.

With --text, the first figure is that of the `pretrain` command, whose rows hold several documents that attend apart.
All other programs take one random sequence a row. They run one after another, as no GPU holds them all.
"""

import argparse
import contextlib
import functools
import io
import json
import statistics
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import engine
from benchmarks import masked_lm, modern_peers
from benchmarks.masked_lm import Text
from benchmarks.modern_peers import VOCABULARY, Size
from benchmarks.timing import Step, compare, hardware
from engine.models.build import build_model
from engine.models.keys import config_from_keys
from engine.native.cache import cache_folder

GPU = torch.device("cuda")
BASE, LARGE = Size(768, 1152, 22, 12), Size(1024, 2624, 28, 16)


class Case(NamedTuple):
    name: str
    size: Size
    batch: int
    seq: int

    def keys(self) -> dict[str, int]:
        return dict(zip(("hidden_size", "intermediate_size", "num_hidden_layers", "heads"), self.size, strict=True))


CASES = [
    Case("ModernBERT-base", BASE, 32, 1024),
    Case("ModernBERT-base", BASE, 4, 8192),
    Case("ModernBERT-large", LARGE, 32, 1024),
    Case("ModernBERT-base", BASE, 11, 3001),
    Case("ModernBERT-base", BASE, 100, 333),
    Case("ModernBERT-base with heads of 32", BASE._replace(heads=24), 32, 1024),
]


def pretraining(case: Case, text: str, tokenizer: str) -> tuple[float, float]:
    """The milliseconds of a step, once its graph is captured, and the peak GiB."""
    masked_lm.release_memory()
    before = torch.cuda.memory_allocated() / 2**30
    sections: dict[str, dict[str, Any]] = {
        "model": case.keys(),
        "data": {"train": text, "tokenizer": tokenizer, "seq_length": case.seq, "cache": cache_folder() / "benchmarks"},
        "train": {"steps": 30, "log_every": 5, "batch_size": case.batch, "micro_batch_size": case.batch},
    }
    changes = {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        result = engine.train("modernbert-base", changes | {"output": folder})
        lines = [json.loads(line) for line in (result.output / "metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if "tokens_per_second" in line][2:]
    speed = statistics.median(line["tokens_per_second"] for line in lines)
    return case.batch * case.seq / speed * 1000, lines[-1]["memory_gib"] - before


def ours(case: Case, text: Text) -> Step:
    with GPU:
        model = build_model(config_from_keys({"family": "modernbert", **case.keys()}, VOCABULARY, {"pad": 0}))
    return masked_lm.engine_step(model, text)


def compiled(case: Case, text: Text, flex: bool) -> Step:
    torch.compiler.reset()
    with GPU:
        local = modern_peers.flex_window(case.seq) if flex else modern_peers.flash_window(case.batch, case.seq)
        model = modern_peers.TunedModernBert(case.size, case.seq, local)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return masked_lm.torch_step(model, lambda: model(*text), on_gpu=True, capturable=True)


def hugging_face(case: Case, text: Text) -> Step:
    from transformers import ModernBertConfig, ModernBertForMaskedLM

    keys = case.keys()
    with GPU:
        config = ModernBertConfig(num_attention_heads=keys.pop("heads"), **keys, sparse_prediction=True)
        model = ModernBertForMaskedLM(config)
    return masked_lm.hugging_face_step(model, text)


PROGRAMS: dict[str, tuple[str, Callable[[Case, Text], Step]]] = {
    "ours": ("bert-engine", ours),
    "flash": ("tuned `torch.compile`, FlashAttention-2", functools.partial(compiled, flex=False)),
    "flex": ("tuned `torch.compile`, FlexAttention", functools.partial(compiled, flex=True)),
    "eager": ("Hugging Face eager", hugging_face),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="their numbers, from 0")
    parser.add_argument("--programs", nargs="*", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--text", help="a corpus for the pretrain command")
    parser.add_argument("--tokenizer", default="answerdotai/ModernBERT-base")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each figure")
    arguments = parser.parse_args()

    print(f"{hardware(GPU)}\n")
    masked_lm.print_steps_header()
    for case in (CASES[number] for number in arguments.cases):
        text, times, peaks = Text.random(case.batch, case.seq, VOCABULARY, 30, GPU), {}, {}
        if arguments.text:
            name = "bert-engine `pretrain`"
            times[name], peaks[name] = pretraining(case, arguments.text, arguments.tokenizer)
        for name, make in (PROGRAMS[program] for program in arguments.programs):
            step, peaks[name] = masked_lm.with_peak(functools.partial(make, case, text))
            times |= compare({name: step}, GPU, arguments.seconds, rounds=3)
            del step
        masked_lm.print_steps(f"{case.name}, {case.batch} x {case.seq}", text.ids.numel(), times, peaks)


if __name__ == "__main__":
    main()
