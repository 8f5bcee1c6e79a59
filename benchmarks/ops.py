"""Forward + backward of each fused op, beside PyTorch eager and torch.compile.

python -m benchmarks.ops [--rows 512 16384] [--only FusedLinear]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import bert_engine
from benchmarks.timing import Step, compare, default_device, graphed, hardware, print_header, print_row

Function = Callable[..., Tensor]

CURVES: dict[str, Function] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "star_relu": lambda x: 0.8944 * F.relu(x).square() - 0.4472,
    "smelu": lambda x: torch.where(x >= 2, x, F.relu(x + 2).square() / 8),
}
GATES: dict[str, Function] = {"glu": torch.sigmoid, "swiglu": F.silu, "geglu": F.gelu}


class Peer(torch.nn.Module):
    """A function of the inputs and the parameters as a module, so that every candidate pays for a module's call."""

    def __init__(self, function: Function, parameters: list[torch.nn.Parameter]) -> None:
        super().__init__()
        self.function, self.weights = function, parameters

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *self.weights)


class Case(NamedTuple):
    name: str
    ours: torch.nn.Module
    reference: Function  # of the inputs and the parameters
    input_widths: list[int]


class Gated(torch.nn.Linear):
    function: Function

    def forward(self, x: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        return self.function(x, y, self.weight, self.bias)


def _activated(curve: Function) -> Function:
    return lambda x, weight, bias: curve(F.linear(x, weight, bias))


def _two_layers(curve: Function) -> Function:
    return lambda x, weight1, bias1, weight2, bias2: F.linear(curve(F.linear(x, weight1, bias1)), weight2, bias2)


def _gated(curve: Function) -> Function:
    return lambda x, y, weight, bias: F.linear(curve(x) * y, weight, bias)


def cases(narrow: int, wide: int) -> Iterator[Case]:
    for approximate, curve in [("tanh", "gelu_tanh"), ("none", "gelu")]:
        block = bert_engine.FusedDenseGeluDense(narrow, wide, narrow, approximate=approximate)
        yield Case(f"FusedDenseGeluDense, {curve}", block, _two_layers(CURVES[curve]), [narrow])
    for name, function in CURVES.items():
        yield Case(
            f"FusedLinear, {name}", bert_engine.FusedLinear(narrow, wide, True, name), _activated(function), [narrow]
        )
    yield Case("FusedDense", bert_engine.FusedDense(narrow, wide), F.linear, [narrow])
    for name, function in GATES.items():
        gated = Gated(wide, narrow)
        gated.function = getattr(bert_engine, f"{name}_linear")
        yield Case(f"{name}_linear", gated, _gated(function), [wide, wide])


def steps(case: Case, rows: int, device: torch.device, dtype: torch.dtype) -> dict[str, Step]:
    parameters = list(case.ours.to(device, dtype).parameters())
    inputs = [torch.randn(rows, width, device=device, dtype=dtype, requires_grad=True) for width in case.input_widths]
    d_output = torch.randn_like(case.ours(*inputs))

    def step(module: Function) -> object:
        return torch.autograd.grad(module(*inputs), [*inputs, *parameters], d_output)

    torch.compiler.reset()
    eager = Peer(case.reference, parameters)
    compiled = torch.compile(eager, fullgraph=True, dynamic=False)
    modules: dict[str, Function] = {"ours": case.ours, "eager": eager, "compiled": compiled}
    return {name: partial(step, module) for name, module in modules.items()}


def main() -> None:
    device = default_device()
    on_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[512, 16384] if on_gpu else [512])
    parser.add_argument("--features", type=int, nargs=2, default=[1024, 4096], metavar=("NARROW", "WIDE"))
    parser.add_argument(
        "--dtype", choices=["float32", "float16", "bfloat16"], default="bfloat16" if on_gpu else "float32"
    )
    parser.add_argument("--only", nargs="+", default=[""], help="the ops whose name holds one of these")
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on each candidate")
    parser.add_argument("--graphs", action="store_true", help="replay CUDA graphs, which leaves the host out")
    options = parser.parse_args()

    print(f"{hardware(device)}; {options.dtype}; features {options.features}; forward + backward, ms\n")
    print_header(["Op", "Rows", "Ours", "Eager", "torch.compile", "Over the faster"])
    for rows in options.rows:
        for case in cases(*options.features):
            if any(part in case.name for part in options.only):
                candidates = steps(case, rows, device, getattr(torch, options.dtype))
                if options.graphs:
                    candidates = {name: graphed(step) for name, step in candidates.items()}
                times = compare(candidates, device, options.seconds)
                speedup = min(times["eager"], times["compiled"]) / times["ours"]
                print_row([case.name, rows, *(f"{time:.3f}" for time in times.values()), f"{speedup:.2f}x"])


if __name__ == "__main__":
    main()
