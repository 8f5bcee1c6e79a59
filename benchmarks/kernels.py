"""Each kernel of one layer's forward and backward on a GPU, beside its floor.

A floor is the larger of the kernel's bytes at the speed of a plain copy and its arithmetic at the speed of a large
matrix product. Both speeds are measured here.
"""

import argparse
import os
import re
import statistics
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.layer import our_layer
from benchmarks.timing import Step, compare, hardware, print_header, print_row

GROUPED = "WeightGradient"
GEMM = r"nvjet|gemm|cutlass"


class Work(NamedTuple):
    name: str
    kernel: str  # a pattern for its name
    operations: float
    bytes: float


def work_of_layer(tokens: int, seq: int, hidden: int) -> list[Work]:
    """In the order of the launches."""
    matrix = 2 * tokens * hidden

    def gemm(name: str, width: int, other_matrices: int = 0) -> Work:
        return Work(name, GEMM, 2 * tokens * width * hidden**2, (1 + width + other_matrices) * matrix)

    norm, norm_gradient = (
        Work(f"Dropout + residual + norm{n}", k, 0, 4 * matrix)
        for n, k in [("", "norm_forward"), (", gradient", "norm_backward")]
    )
    return [
        gemm("QKV", 3),
        Work("Attention", "attention_forward|flash_fwd", 4 * tokens * seq * hidden, 4 * matrix),
        gemm("Attention output", 1),
        norm,
        gemm("Intermediate + GELU", 4, 4),
        gemm("Output", 4),
        norm,
        norm_gradient,
        gemm("Output, input gradient x GELU'", 4, 4),
        gemm("Output, weight gradient", 4),
        gemm("Intermediate, weight gradient", 4),
        gemm("Intermediate, input gradient + residual", 4, 1),
        norm_gradient,
        gemm("Attention output, weight gradient", 1),
        gemm("Attention output, input gradient", 1),
        Work("Attention, gradient", "attention_backward|flash_bwd_dq_dk", 10 * tokens * seq * hidden, 8 * matrix),
        gemm("QKV, weight gradient", 3),
        gemm("QKV, input gradient + residual", 3, 1),
    ]


def with_grouped_gradients(works: list[Work]) -> list[Work]:
    """A small batch takes its four weight gradients last, in one launch."""
    four = [work for work in works if work.name.endswith("weight gradient")]
    operations, moved = sum(work.operations for work in four), sum(work.bytes for work in four)
    return [
        *(work for work in works if work not in four),
        Work("The four weight gradients", GROUPED, operations, moved),
    ]


def launch_one_by_one() -> None:
    """Call it before CUDA starts. Kernels that overlap count each other's time, and start in another order."""
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"


def kernel_times(step: Step, repeats: int = 100) -> list[tuple[str, float]]:
    """The name and the median microseconds of each launch of `step`, over the later half of `repeats`."""
    compare({"warm": step}, torch.device("cuda"), 0.3)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    events = sorted(
        (e for e in profiler.events() if e.device_type == DeviceType.CUDA), key=lambda e: e.time_range.start
    )
    count = round(len(events) / repeats)
    late = events[-count * (repeats // 2) :]
    return [(late[i].name, statistics.median(e.time_range.elapsed_us() for e in late[i::count])) for i in range(count)]


def ceilings() -> tuple[float, float]:
    """Operations and bytes a microsecond."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    source, copy = torch.randn(2, 2**28, device="cuda", dtype=torch.bfloat16)
    times = compare({"product": lambda: a @ b, "copy": lambda: copy.copy_(source)}, a.device)
    return 2 * 8192**3 / times["product"] / 1000, 2 * source.nbytes / times["copy"] / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("--hidden", 1024), ("--batch", 32), ("--seq", 512)]:
        parser.add_argument(name, type=int, default=default)
    arguments = parser.parse_args()
    launch_one_by_one()
    x = torch.randn(arguments.batch, arguments.seq, arguments.hidden, device="cuda", dtype=torch.bfloat16)
    launches = kernel_times(our_layer(x.requires_grad_()))
    operations, bandwidth = ceilings()
    expected = work_of_layer(arguments.batch * arguments.seq, arguments.seq, arguments.hidden)
    if any(GROUPED in name for name, _ in launches):
        expected = with_grouped_gradients(expected)

    speeds = f"a product runs at {operations / 1e6:.0f} TFLOP/s, a copy at {bandwidth / 1e6:.2f} TB/s"
    print(f"{hardware(x.device)}; {speeds}\n")
    print_header(["Kernel", "Microseconds", "Floor", "Floor / time"])
    small, floors = defaultdict(list), 0.0
    for name, time in launches:
        if not expected or not re.search(expected[0].kernel, name):
            small[re.split(r"[<(]", name.replace("(anonymous namespace)::", ""))[0].split("::")[-1]].append(time)
            continue
        work = expected.pop(0)
        floor = max(work.operations / operations, work.bytes / bandwidth)
        floors += floor
        print_row([work.name, f"{time:.1f}", f"{floor:.1f}", f"{floor / time:.0%}"])
    for name, times in small.items():
        print_row([f"{len(times)} x `{name}`", f"{sum(times):.1f}", "", ""])
    total = sum(time for _, time in launches)
    print_row(["Sum", f"{total:.0f}", f"{floors:.0f}", f"{floors / total:.0%}"])


if __name__ == "__main__":
    main()
