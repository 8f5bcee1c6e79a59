"""A run's numbers on disk: metrics.jsonl, TensorBoard's events where it is installed, and the plot of the loss."""

import importlib.util
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from engine.data.disk import sync
from engine.training.folder import RunFolder, replacing, writing

_MOST_POINTS = 1000  # in a plotted curve; more are averaged, as drawing them all takes seconds


class Metrics:
    """Opening it at the step that the run goes on from drops whatever was logged after that step."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._folder = folder
        with writing(folder.metrics):
            folder.metrics.touch()
            size, kept = _cut(folder.metrics, step) if step else (0, {})
            self._file = folder.metrics.open("ab", buffering=0)
            self._file.truncate(size)
        self.validated = kept.get("step") == step and "valid_loss" in kept
        self._board = _open_tensorboard(folder.tensorboard, step)

    def write(self, record: Mapping[str, float]) -> None:
        """JSON has no NaN, so what is not finite is written as null."""
        finite = {name: value if math.isfinite(value) else None for name, value in record.items()}
        line = memoryview(json.dumps(finite).encode() + b"\n")
        with writing(self._folder.metrics):
            while line:
                line = line[self._file.write(line) :]
        with writing(self._folder.tensorboard):
            for name in record.keys() - {"step"} if self._board else ():
                self._board.add_scalar(name, record[name], record["step"])

    def sync(self) -> None:
        """Before a checkpoint, which must not outlive the lines of its steps in a power cut."""
        with writing(self._folder.metrics):
            sync(self._file)

    def plot(self) -> None:
        from matplotlib.figure import Figure

        records = list(filter(None, map(_parse, self._folder.metrics.read_bytes().splitlines())))
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        for key, label, style in (("loss", "training", "-"), ("valid_loss", "validation", ".-")):
            if points := [(record["step"], record[key]) for record in records if record.get(key) is not None]:
                groups = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
                axes.plot(*np.transpose([group.mean(0) for group in groups]), style, label=label, linewidth=1)
        axes.set(xlabel="step", ylabel="loss (nats)")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(loc="upper right")
        with replacing(self._folder.plot) as draft:
            figure.savefig(draft, format="png", dpi=120)

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def _lines_backwards(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Each whole line with where it ends. A kill may have left half a line after them."""
    end = text.rfind(b"\n") + 1
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        yield end, text[start:end]
        end = start


def _cut(path: Path, step: int) -> tuple[int, dict[str, Any]]:
    """The size of the file up to `step`, and the last record in that part. Only the lines after it are parsed."""
    for end, line in _lines_backwards(path.read_bytes()):
        if (record := _parse(line)) and record["step"] <= step:
            return end, record
    return 0, {}


def _open_tensorboard(folder: Path, step: int) -> Any:
    if importlib.util.find_spec("tensorboard") is None:
        return None
    from torch.utils.tensorboard import SummaryWriter

    with writing(folder):
        return SummaryWriter(str(folder), purge_step=step + 1 if step else 0, flush_secs=10)
