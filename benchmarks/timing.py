"""Times several candidates in turns. A GPU at its power limit drifts, so only figures of one run compare."""

import os
import platform
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

Step = Callable[[], object]


def _block_ms(step: Step, calls: int, device: torch.device) -> float:
    """Milliseconds a call, over `calls` of them back to back, the host's share included."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) * 1000 / calls


def compare(steps: Mapping[str, Step], device: torch.device, seconds: float = 0.5, rounds: int = 7) -> dict[str, float]:
    """The median milliseconds of each step, which runs for about `seconds`, in `rounds` turns.

    A step inherits the clocks and caches that the one before it left. So the order is shuffled for each round, and the
    start of each turn is not timed.
    """
    calls = {}
    for name, step in steps.items():
        _block_ms(step, 2, device)
        calls[name] = max(1, round(seconds * 1000 / rounds / _block_ms(step, 2, device)))
    times: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(steps), len(steps)):
            for _ in range(calls[name] // 3):
                steps[name]()
            times[name].append(_block_ms(steps[name], calls[name], device))
    return {name: statistics.median(turns) for name, turns in times.items()}


def python_seconds(*arguments: object, checkout: Path | None = None) -> float:
    """Times a whole Python process. With `-m`, it takes the package from `checkout`, which is its working folder."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # An installed package has its bytecode.
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], cwd=checkout, env=environment, check=True)
    return time.perf_counter() - start


def graphed(step: Step) -> Step:
    """`step` as a CUDA graph, so that the cost of launching drops out."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda keep_alive=step: graph.replay()  # type: ignore[misc]


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_row(cells: Iterable[object]) -> None:
    """One row of a Markdown table, as soon as it is known."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))
