"""One post-LN layer, forward + backward, dropout 0.1, beside the peers: bf16 on a GPU, fp32 on the CPU."""

import argparse
import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import bert_engine
from benchmarks import peers
from benchmarks.timing import Step, compare, default_device, graphed, hardware, print_header, print_row


class Case(NamedTuple):
    hidden: int
    batch: int
    seq: int
    kind: str = ""  # "padded": lengths from seq / 8 to seq, which fill 56%; "graph": replayed from a CUDA graph

    def __str__(self) -> str:
        return (
            f"{self.hidden}, {self.batch} x {self.seq}"
            + {"": "", "padded": ", 56% full", "graph": ", CUDA graph"}[self.kind]
        )


GPU_CASES = [
    Case(1024, 32, 512), Case(1024, 128, 128), Case(768, 32, 512), Case(768, 128, 128), Case(1024, 32, 512, "padded"),
    Case(768, 8, 128), Case(768, 8, 128, "graph"),
]  # fmt: skip
CPU_CASES = [Case(768, 2, 512), Case(768, 8, 128)]
OURS, OURS_TUNED = "bert-engine", "with `test_gemm`"
COMPILED, HUGGING_FACE, DEEPSPEED = "tuned `torch.compile`", "Hugging Face eager", "DeepSpeed fp16"
NAMES = (OURS, OURS_TUNED, COMPILED, HUGGING_FACE, DEEPSPEED)


def our_layer(x: Tensor, keep: Tensor | None = None, **options: bool) -> Step:
    """A stack packs once for all its layers, so packing is outside the step."""
    hidden = x.shape[-1]
    layer = bert_engine.create_layer({"hidden_size": hidden, "heads": hidden // peers.HEAD_SIZE, **options}).to(x)
    if keep is None:
        return peers.forward_and_backward(layer, layer, x)
    packed, packing = bert_engine.pack(x.detach(), keep)
    forward = functools.partial(layer, cu_seqlens=packing.cu_seqlens, max_seqlen=packing.max_seqlen)
    return peers.forward_and_backward(forward, layer, packed.requires_grad_())


def compiled_layer(x: Tensor, mask: Tensor | None) -> Step:
    layer = peers.TunedLayer(x.shape[-1]).to(x)
    torch.compiler.reset()
    compiled = torch.compile(layer, dynamic=False)
    step = peers.forward_and_backward(lambda x: compiled(x, mask), layer, x)

    def with_cudnn() -> object:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return step()

    return with_cudnn if x.is_cuda else step


def steps_of(case: Case, device: torch.device, with_peers: bool) -> dict[str, Step]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    x = torch.randn(case.batch, case.seq, case.hidden, device=device, dtype=dtype, requires_grad=True)
    keep = mask = None
    if case.kind == "padded":
        lengths = torch.linspace(case.seq / 8, case.seq, case.batch, device=device).round()
        keep = torch.arange(case.seq, device=device) < lengths[:, None]
        mask = keep[:, None, None]
    steps = {OURS: our_layer(x, keep)}
    if x.is_cuda:
        steps[OURS_TUNED] = our_layer(x, keep, test_gemm=True)
    if with_peers:
        theirs = peers.hugging_face_layer(case.hidden).to(x)
        steps[COMPILED] = compiled_layer(x, mask)
        steps[HUGGING_FACE] = peers.forward_and_backward(lambda x: theirs(x, mask), theirs, x)
    if case.kind == "graph":
        return {name: graphed(step) for name, step in steps.items()}
    if with_peers and x.is_cuda and case.batch * case.seq > 4096:
        steps[COMPILED] = graphed(steps[COMPILED])  # at its best: a slow host holds it back even at these sizes
    if with_peers and x.is_cuda and (deepspeed := peers.deepspeed_layer(x, keep)):
        steps[DEEPSPEED] = deepspeed
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--cases", type=int, nargs="+", help="row numbers, from 0; default: all")
    parser.add_argument("--seconds", type=float, help="for each figure; default: 0.5 on a GPU, 5 on the CPU")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    cases, seconds = (GPU_CASES, 0.5) if arguments.device.type == "cuda" else (CPU_CASES, 5.0)

    print(f"{hardware(arguments.device)}; milliseconds, and in brackets how many times as long as bert-engine\n")
    print_header(["Hidden, batch x length", *NAMES])
    for case in (cases[number] for number in arguments.cases or range(len(cases))):
        steps = steps_of(case, arguments.device, not arguments.no_peers)
        times = compare(steps, arguments.device, arguments.seconds or seconds)
        others = (
            f"{times[name]:.3f} ({times[name] / times[OURS]:.2f}x)" if name in times else "" for name in NAMES[1:]
        )
        print_row([case, f"{times[OURS]:.3f}", *others])


if __name__ == "__main__":
    main()
