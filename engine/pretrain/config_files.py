from collections.abc import Sequence
from pathlib import Path

from engine import tasks
from engine.training.config import RunConfig
from engine.training.config_files import dump_config

__all__ = ["dump_config", "load_config"]


def load_config(name_or_path: str | Path, overrides: Sequence[str] = ()) -> RunConfig:
    return tasks.load_config(name_or_path, overrides)
