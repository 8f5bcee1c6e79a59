"""One layer's time while another stream holds some multiprocessors, as NCCL's kernels do during backward.

It needs a GPU and CuPy, which compiles the kernel that holds them.
"""

import argparse
import importlib
import statistics

import torch

from benchmarks.layer import compiled_layer, our_layer
from benchmarks.timing import Step, graphed, hardware, print_header, print_row

CALLS, ROUNDS = 20, 3
_HOLD = """
extern "C" __global__ void hold(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) __nanosleep(500);
}
"""


class Holder:
    """Its blocks have NCCL's 640 threads, and so much shared memory that no block of a GEMM fits beside one."""

    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy")
        self._kernel, self._stream = self._cupy.RawKernel(_HOLD, "hold"), self._cupy.cuda.Stream(non_blocking=True)
        self._bytes = self._cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] * 7 // 10
        self._kernel.max_dynamic_shared_size_bytes = self._bytes

    def time_ms(self, step: Step, held: int) -> float:
        alone = _time_ms(step)
        if not held:
            return _time_ms(step)
        cycles = self._cupy.int64(alone * (CALLS + 1) * 10**7)  # about five times as long as the calls take alone
        self._kernel((held,), (640,), (cycles,), shared_mem=self._bytes, stream=self._stream)
        beside = _time_ms(step)
        if self._stream.done:
            raise RuntimeError("the multiprocessors were freed before the layer's calls had ended")
        self._stream.synchronize()
        return beside


def _time_ms(step: Step) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    step()
    start.record()
    for _ in range(CALLS):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held", type=int, nargs="+", default=[0, 4, 16, 24], help="multiprocessors")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    x = torch.randn(32, 512, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    steps, holder = {"bert-engine": graphed(our_layer(x))}, Holder()
    if not arguments.no_peers:
        steps["tuned `torch.compile`"] = graphed(compiled_layer(x, None))

    print(f"{hardware(x.device)}; milliseconds of forward + backward at hidden 1024, 32 x 512\n")
    print_header(["Multiprocessors held", *map(str, arguments.held)])
    for name, step in steps.items():
        rounds = [[holder.time_ms(step, held) for held in arguments.held] for _ in range(ROUNDS)]
        print_row([name, *(f"{statistics.median(times):.2f}" for times in zip(*rounds, strict=True))])


if __name__ == "__main__":
    main()
