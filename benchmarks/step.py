"""A whole training step of BERT beside the peers, with 15% masked and dropout 0.1.

On a GPU, bert-engine and the tuned peer replay CUDA graphs. Compiling the peer takes minutes.
"""

import argparse
import functools
from typing import NamedTuple

import torch

import bert_engine
from benchmarks import masked_lm, peers
from benchmarks.masked_lm import Text
from benchmarks.timing import Step, compare, default_device, hardware
from bert_engine.models.config import EncoderConfig
from bert_engine.models.heads.masked_lm import Bert


class Case(NamedTuple):
    name: str
    hidden: int
    layers: int
    batch: int
    seq: int


GPU_CASES = [
    Case("BERT-large", 1024, 24, 32, 512),
    Case("BERT-base", 768, 12, 32, 512),
    Case("BERT-base", 768, 12, 16, 128),
]
CPU_CASES = [Case("BERT-base", 768, 12, 4, 128)]


def ours(case: Case, text: Text) -> Step:
    layer = bert_engine.TransformerConfig(hidden_size=case.hidden, heads=case.hidden // peers.HEAD_SIZE)
    with text.ids.device:
        model = Bert(EncoderConfig(layer=layer, num_hidden_layers=case.layers))
    return masked_lm.engine_step(model, text)


def compiled(case: Case, text: Text) -> Step:
    with text.ids.device:
        model = peers.TunedBert(case.hidden, case.layers)
    torch.compiler.reset()
    forward = torch.compile(model, dynamic=False)
    return masked_lm.torch_step(model, lambda: forward(*text), text.ids.is_cuda, capturable=text.ids.is_cuda)


def hugging_face(case: Case, text: Text) -> Step:
    from transformers import BertForMaskedLM

    with text.ids.device:
        model = BertForMaskedLM(peers.hugging_face_config(case.hidden, case.layers))
    return masked_lm.hugging_face_step(model, text)


CANDIDATES = {
    "bert-engine": ours,
    "tuned `torch.compile`": compiled,
    "Hugging Face eager": hugging_face,
}


def measure(case: Case, device: torch.device, names: list[str], seconds: float) -> None:
    text, steps, peaks = Text.random(case.batch, case.seq, peers.VOCABULARY, 15, device), {}, {}
    for name in names:
        make = functools.partial(CANDIDATES[name], case, text)
        if text.ids.is_cuda:
            steps[name], peaks[name] = masked_lm.with_peak(make)
        else:
            steps[name] = make()
    label = f"{case.name}, {case.batch} x {case.seq}"
    masked_lm.print_steps(label, text.ids.numel(), compare(steps, device, seconds), peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--cases", type=int, nargs="+", help="their numbers, from 0; default: all")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each figure")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    cases = GPU_CASES if arguments.device.type == "cuda" else CPU_CASES

    print(f"{hardware(arguments.device)}\n")
    masked_lm.print_steps_header()
    for case in (cases[number] for number in arguments.cases or range(len(cases))):
        measure(case, arguments.device, list(CANDIDATES)[: 1 if arguments.no_peers else None], arguments.seconds)


if __name__ == "__main__":
    main()
