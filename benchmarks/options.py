"""What the layer's memory options save and cost, beside PyTorch's own layer.

python -m benchmarks.options
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import bert_engine
from benchmarks.timing import Step, compare, default_device, hardware, print_header, print_row
from bert_engine.native import extension

MEMORY_FLAGS = ("gelu_checkpoint", "normalize_invertible")
CHOICES = {
    "no option": (),
    "`gelu_checkpoint`": ("gelu_checkpoint",),
    "`normalize_invertible`": ("normalize_invertible",),
    "both memory flags": MEMORY_FLAGS,
    "`gradient_checkpointing`": ("gradient_checkpointing",),
}


def kept_bytes(layer: Callable[[Tensor], Tensor], x: Tensor) -> int:
    """What a forward leaves allocated, its output included. That stands for the input, which the layer below made."""
    layer(x)  # so that the workspace has grown
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        output = layer(x)
    del output
    return sum(event.self_cpu_memory_usage + event.self_device_memory_usage for event in profile.events())


def our_layer(hidden: int, device: torch.device, flags: tuple[str, ...]) -> bert_engine.TransformerLayer:
    layer = bert_engine.create_layer({"hidden_size": hidden, "heads": hidden // 64, "dtype": "bf16"}).to(device)
    layer.set_options(**dict.fromkeys(flags, True))
    return layer


def forward_and_backward(layer: nn.Module, x: Tensor) -> Step:
    d_output, inputs = torch.randn_like(x), [x, *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x), inputs, d_output)


def peak_mib(step: Step) -> float:
    """Above what was allocated before, with the workspace counted in."""
    extension().release_workspaces()
    before = torch.cuda.memory_allocated()
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def main() -> None:
    device = default_device()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=32 if device.type == "cuda" else 1)
    options = parser.parse_args()
    hidden = options.hidden

    def random_input(batch: int, length: int) -> Tensor:
        return torch.randn(batch, length, hidden, device=device, dtype=torch.bfloat16, requires_grad=True)

    x = random_input(options.batch, 512)
    layers: dict[str, nn.Module] = {name: our_layer(hidden, device, flags) for name, flags in CHOICES.items()}
    if device.type == "cuda":  # on many processors torch's bf16 GEMM takes minutes
        layers["`nn.TransformerEncoderLayer`"] = nn.TransformerEncoderLayer(
            hidden, hidden // 64, 4 * hidden, activation="gelu", batch_first=True, device=device, dtype=x.dtype
        )
    ms = compare({name: forward_and_backward(layer, x) for name, layer in layers.items()}, device, seconds=0.3)
    print(f"{hardware(device)}; bf16, hidden {hidden}, {options.batch} x 512, dropout 0.1\n")
    print_header(["Layer", "Kept, bytes per token x hidden", "Forward + backward, ms", "Against no option"])
    for name, layer in layers.items():
        kept = kept_bytes(layer, x) / x.numel()
        print_row([name, f"{kept:.2f}", f"{ms[name]:.2f}", f"{ms[name] / ms['no option']:.2f}x"])

    if device.type == "cuda":
        print()
        print_header(["Batch x length", "Kept, MiB", "Peak, MiB"])
        layer = our_layer(hidden, device, ("attn_dropout_checkpoint",))
        for batch, length in ((16, 1024), (2, 8192)):
            x = random_input(batch, length)
            peak = peak_mib(forward_and_backward(layer, x))
            print_row([f"{batch} x {length}", f"{kept_bytes(layer, x) / 2**20:.0f}", f"{peak:.0f}"])


if __name__ == "__main__":
    main()
