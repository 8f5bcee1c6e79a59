"""loss.png: both losses against the step and against the seconds, in bounded time and memory."""

from typing import Any

import numpy as np

from bert_engine.support.atomic import replacing
from bert_engine.training.folder import RunFolder
from bert_engine.training.logging.metrics import parse

_MOST_LINES = 8000  # kept for a curve; of more, an even sample is
_MOST_POINTS = 1000  # drawn for a curve; more are averaged
_AXES = {"step": "step", "seconds": "seconds in steps"}


class _Curve:
    def __init__(self, key: str, label: str, style: str) -> None:
        self.key, self._label, self._style = key, label, style
        self._lines: list[bytes] = []
        self._last, self._seen, self._stride = b"", 0, 1

    def add(self, line: bytes) -> None:
        if self._seen % self._stride == 0:
            self._lines.append(line)
        if len(self._lines) > _MOST_LINES:
            self._lines, self._stride = self._lines[::2], 2 * self._stride
        self._last, self._seen = line, self._seen + 1

    def draw(self, panels: dict[str, Any]) -> None:
        records = list(filter(None, map(parse, dict.fromkeys([*self._lines, self._last]))))
        for x, axes in panels.items():
            pairs = [(record.get(x), record.get(self.key)) for record in records]
            if points := [pair for pair in pairs if None not in pair]:
                groups = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
                means = np.transpose([group.mean(0) for group in groups])
                axes.plot(*means, self._style, label=self._label, linewidth=1)


class Plot:
    """Each drawing reads only the lines that metrics.jsonl has gained since the one before."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._read = folder, 0
        self._training, self._validation = _Curve("loss", "training", "-"), _Curve("valid_loss", "validation", ".-")

    def draw(self) -> None:
        from matplotlib.figure import Figure

        self._catch_up()
        figure = Figure(figsize=(10, 4.5))
        figure.subplots_adjust(left=0.08, right=0.98, bottom=0.11, top=0.97, wspace=0.04)
        panels = dict(zip(_AXES, figure.subplots(1, len(_AXES), sharey=True), strict=True))
        for curve in (self._training, self._validation):
            curve.draw(panels)
        for x, axes in panels.items():
            axes.set(xlabel=_AXES[x])
            axes.grid(alpha=0.3)
        panels["step"].set(ylabel="loss")
        if panels["step"].lines:
            panels["step"].legend(loc="upper right")
        with replacing(self._folder.plot) as draft:
            figure.savefig(draft, format="png", dpi=110)

    def _catch_up(self) -> None:
        if not self._folder.metrics.is_file():
            return
        with self._folder.metrics.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):
                    (self._validation if b'"valid_loss"' in line else self._training).add(line)
                    self._read += len(line)
