"""Attention alone on a Hopper GPU, in bf16, beside torch's fastest kernels, all replayed from CUDA graphs."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.modern_peers import Attend, flash_window, flex_window
from benchmarks.timing import Step, compare, graphed, hardware, print_header, print_row
from bert_engine.native import extension
from bert_engine.ops.dropout import draw_key

TOKENS, HIDDEN = 16384, 1024


def ours(qkv: Tensor, heads: int, rate: float, window: int | None, backward: bool) -> Step:
    """Its backward does more than the peers': with dropout it sums the QKV bias's gradient, as for BERT, and without
    it rotates dQ and dK back, as for ModernBERT."""
    d_output, fixed_key = torch.randn_like(qkv[..., :HIDDEN]).flatten(0, 1), draw_key(qkv.device)

    def step() -> object:
        key = draw_key(qkv.device) if rate else fixed_key
        attention = extension().Attention(heads, rate, key, None, window, 0 if rate else 10_000)
        attended = attention.forward(qkv)
        return attention.backward(d_output, qkv, *attended, rate > 0) if backward else attended

    return graphed(step)


def library(backend: SDPBackend, rate: float) -> Attend:
    def attend(*parts: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in parts)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, None, rate).transpose(1, 2)

    return attend


def peers(batch: int, length: int, rate: float, window: int | None) -> dict[str, Attend]:
    if window is None:
        backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
        return {name: library(backend, rate) for name, backend in backends.items()}
    with torch.device("cuda"):
        return {
            "FlexAttention": torch.compile(flex_window(length, window), dynamic=False),
            "FlashAttention-2": flash_window(batch, length, window),
        }


def theirs(qkv: Tensor, heads: int, attend: Attend, backward: bool) -> Step:
    parts = [part.contiguous().requires_grad_() for part in qkv.unflatten(2, (3, heads, -1)).unbind(2)]
    d_output = torch.randn_like(parts[0])
    return graphed(lambda: torch.autograd.grad(attend(*parts), parts, d_output) if backward else attend(*parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32, 128, 256, 512, 1024, 8192])
    parser.add_argument("--head-size", type=int, default=64)
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--dropout", type=float, default=0.1)
    group.add_argument("--window", type=int, help="keys on each side; the peers then take no dropout")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure")
    arguments = parser.parse_args()
    device, heads, window = torch.device("cuda"), HIDDEN // arguments.head_size, arguments.window
    rate = arguments.dropout if window is None else 0

    print(f"{hardware(device)}; {heads} heads; milliseconds of forward / forward + backward\n")
    for length in arguments.lengths:
        qkv = torch.randn(TOKENS // length, length, 3 * HIDDEN, device=device, dtype=torch.bfloat16)
        others, passes = peers(len(qkv), length, rate, window), []
        if length == arguments.lengths[0]:
            print_header(["Batch x length", "bert-engine", *others, "Lead over the faster"])
        for backward in (False, True):
            steps = {name: theirs(qkv, heads, attend, backward) for name, attend in others.items()}
            passes.append(
                compare({"ours": ours(qkv, heads, rate, window, backward), **steps}, device, arguments.seconds)
            )
        forward, both = passes
        lead = min(both[name] for name in others) / both["ours"]
        print_row([f"{len(qkv)} x {length}", *(f"{forward[n]:.3f} / {both[n]:.3f}" for n in both), f"{lead:.2f}x"])


if __name__ == "__main__":
    main()
