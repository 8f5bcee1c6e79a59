"""Attention alone on a Hopper GPU, in bf16, beside cuDNN and FlashAttention-2, all replayed from CUDA graphs."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import Step, compare, graphed, hardware, print_header, print_row
from engine.native import extension
from engine.ops.dropout import draw_key

TOKENS, HIDDEN = 16384, 1024
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def ours(qkv: Tensor, heads: int, rate: float, backward: bool) -> Step:
    """Its backward also sums the gradient of the QKV bias, which the peers leave to another kernel."""
    native, d_output = extension(), torch.randn_like(qkv[..., :HIDDEN]).flatten(0, 1)

    def step() -> object:
        key = draw_key(qkv.device)
        attended = native.attention_forward(qkv, heads, rate, key, None)
        return native.attention_backward(d_output, qkv, *attended, heads, rate, key, None) if backward else attended

    return graphed(step)


def theirs(qkv: Tensor, heads: int, rate: float, backward: bool, backend: SDPBackend) -> Step:
    parts = [part.contiguous().transpose(1, 2).requires_grad_() for part in qkv.unflatten(2, (3, heads, -1)).unbind(2)]
    q, k, v = parts
    d_output = torch.randn_like(q)

    def step() -> object:
        output = F.scaled_dot_product_attention(q, k, v, None, rate)
        return torch.autograd.grad(output, parts, d_output) if backward else output

    with sdpa_kernel(backend):
        return graphed(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32, 128, 256, 512, 1024, 8192])
    parser.add_argument("--head-size", type=int, default=64)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure")
    arguments = parser.parse_args()
    device, heads = torch.device("cuda"), HIDDEN // arguments.head_size

    print(f"{hardware(device)}; {heads} heads; milliseconds of forward / forward + backward\n")
    print_header(["Batch x length", "bert-engine", *BACKENDS, "Lead over the faster"])
    for length in arguments.lengths:
        qkv = torch.randn(TOKENS // length, length, 3 * HIDDEN, device=device, dtype=torch.bfloat16)
        passes = []
        for backward in (False, True):
            call = (qkv, heads, arguments.dropout, backward)
            steps = {"ours": ours(*call), **{name: theirs(*call, backend) for name, backend in BACKENDS.items()}}
            passes.append(compare(steps, device, arguments.seconds))
        forward, both = passes
        lead = min(both[name] for name in BACKENDS) / both["ours"]
        print_row([f"{len(qkv)} x {length}", *(f"{forward[n]:.3f} / {both[n]:.3f}" for n in both), f"{lead:.2f}x"])


if __name__ == "__main__":
    main()
