from pathlib import Path

from engine.tasks import task_named
from engine.training import export as exporting


def export(run: Path, step: int | None = None, destination: Path | None = None) -> Path:
    return exporting.export(task_named, run, step, destination)
