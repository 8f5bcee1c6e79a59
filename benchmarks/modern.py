"""A whole training step of ModernBERT on a GPU beside the peers, with 30% masked and no dropout.

With --text, the first figure is that of the `pretrain` command, whose rows hold several documents that attend apart.
All other programs take one random sequence a row. They run one after another, as no GPU holds them all.
"""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import masked_lm, modern_peers
from benchmarks.masked_lm import Text
from benchmarks.modern_peers import VOCABULARY, Size
from benchmarks.timing import Step, compare, hardware
from bert_engine.models.build import build_model
from bert_engine.models.keys import config_from_keys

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


def ours(case: Case, text: Text, precision: str = "auto") -> Step:
    with GPU:
        model = build_model(config_from_keys({"family": "modernbert", **case.keys()}, VOCABULARY, {"pad": 0}))
    return masked_lm.engine_step(model, text, precision=precision)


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
    "fp8": ("bert-engine in FP8", functools.partial(ours, precision="fp8")),
    "portable": ("bert-engine without Hopper's kernels", lambda case, text: masked_lm.without_hopper(ours(case, text))),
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
            changes = {f"model.{key}": value for key, value in case.keys().items()}
            changes |= {"data.train": arguments.text, "data.tokenizer": arguments.tokenizer}
            times[name], peaks[name] = masked_lm.pretraining("modernbert-base", case.batch, case.seq, changes)
        for name, make in (PROGRAMS[program] for program in arguments.programs):
            step, peaks[name] = masked_lm.with_peak(functools.partial(make, case, text))
            times |= compare({name: step}, GPU, arguments.seconds, rounds=3)
            del step
        masked_lm.print_steps(f"{case.name}, {case.batch} x {case.seq}", text.ids.numel(), times, peaks)


if __name__ == "__main__":
    main()
