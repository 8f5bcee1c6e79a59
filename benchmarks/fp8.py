"""FP8 beside bf16 on a Hopper GPU: whole steps, one layer by its number of tokens, and that layer's kernels.

The steps are those of the `pretrain` command. The peer, torchao, has a row where it is installed.
"""

import argparse
import functools
import importlib.util
import re
from typing import Any

import torch

import bert_engine
from benchmarks import masked_lm, peers
from benchmarks.kernels import kernel_times, launch_one_by_one
from benchmarks.masked_lm import Text
from benchmarks.timing import Step, compare, graphed, hardware, print_header, print_row
from bert_engine.layer import fp8

GPU = torch.device("cuda")
RUNS = [("bert-large", 512), ("bert-base", 512), ("modernbert-base", 1024), ("modernbert-large", 1024)]
ROWS = 32
_MODERN = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), False),
    **dict.fromkeys(("attn_dropout_ratio", "hidden_dropout_ratio"), 0),
    **{"pre_layer_norm": True, "fp32_residual": True, "activation": "geglu", "rotary_theta": 1e4, "window": 64},
}
LAYERS: dict[str, dict[str, Any]] = {
    "BERT-large": {"hidden_size": 1024, "heads": 16},
    "BERT-base": {"hidden_size": 768, "heads": 12},
    "ModernBERT-base": {"hidden_size": 768, "heads": 12, "intermediate_size": 1152, **_MODERN},
}


def torchao_step() -> Step:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    with GPU:
        model, text = peers.TunedBert(1024, 24), Text.random(ROWS, 512, peers.VOCABULARY, 15, GPU)
    convert_to_float8_training(model.layers, config=Float8LinearConfig.from_recipe_name("tensorwise"))
    for layer in model.layers:
        layer.compile(dynamic=False)
    return masked_lm.torch_step(model, lambda: model(*text), on_gpu=True, capturable=True)


def steps(arguments: argparse.Namespace) -> None:
    masked_lm.print_steps_header()
    for config, seq in (RUNS[number] for number in arguments.runs):
        tokenizer = arguments.modernbert if config.startswith("modern") else arguments.bert
        times, peaks = {}, {}
        for precision in ("fp8", "bf16"):
            changes = {"data.train": arguments.text, "data.tokenizer": tokenizer, "engine.precision": precision}
            times[precision], peaks[precision] = masked_lm.pretraining(config, ROWS, seq, changes)
        if config == "bert-large" and importlib.util.find_spec("torchao") and not arguments.no_peers:
            step, peaks["torchao"] = masked_lm.with_peak(torchao_step)
            times |= compare({"torchao": step}, GPU, 1.5, rounds=3)
            del step
        masked_lm.print_steps(f"{config}, {ROWS} x {seq}", ROWS * seq, times, peaks)


def layer_step(name: str, tokens: int, in_fp8: bool) -> Step:
    with GPU:
        layer = bert_engine.create_layer({**LAYERS[name], "dtype": "bf16", "fp8": in_fp8})
        dtype = torch.float32 if layer.config.fp32_residual else torch.bfloat16
        x = torch.randn(tokens // 512, 512, layer.config.hidden_size, dtype=dtype, requires_grad=True)
    return peers.forward_and_backward(layer, layer, x)


def layers(_: argparse.Namespace) -> None:
    counts = [1024, 2048, 4096, 8192, 16384, 32768]
    print_header(["Tokens", *(f"{count:,}" for count in counts)])
    for name in LAYERS:
        pairs = ({on: graphed(layer_step(name, count, on == "fp8")) for on in ("bf16", "fp8")} for count in counts)
        timed = map(functools.partial(compare, device=GPU, seconds=0.1, rounds=3), pairs)
        print_row([name, *(f"{times['bf16'] / times['fp8']:.2f}x" for times in timed)])


def kernels(_: argparse.Namespace) -> None:
    for name, tokens in [("BERT-large", 16384), ("ModernBERT-base", 32768)]:
        for in_fp8 in (False, True):
            print_header([f"{name}, {tokens:,} tokens, {'fp8' if in_fp8 else 'bf16'}", "Microseconds"])
            for kernel, time in kernel_times(layer_step(name, tokens, in_fp8), 20):
                print_row([re.sub(r"void |\(anonymous namespace\)::|\w+::", "", kernel)[:70], f"{time:.1f}"])


def main() -> None:
    parts = {part.__name__: part for part in (steps, layers, kernels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--text", help="a corpus, which the steps need")
    parser.add_argument("--runs", type=int, nargs="+", default=range(len(RUNS)), help="their numbers, from 0")
    parser.add_argument("--bert", default="google-bert/bert-base-uncased", help="BERT's tokenizer")
    parser.add_argument("--modernbert", default="answerdotai/ModernBERT-base", help="ModernBERT's tokenizer")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    if arguments.part == "steps" and not arguments.text:
        parser.error("the steps need --text")
    fp8.LEAST_WORK = 0  # to see where it does not pay
    if arguments.part == "kernels":
        launch_one_by_one()
    print(f"{hardware(GPU)}\n")
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
