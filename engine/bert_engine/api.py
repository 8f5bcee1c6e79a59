"""`bert_engine.train`: a run from a script or a notebook."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bert_engine.tasks import load_config
from bert_engine.training.run import Result, run
from bert_engine.training.signals import Stopped


def train(config: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Result:
    """Starts a run of any task, or goes on with it, as `bert-engine pretrain` and `finetune` do.

    `config` is a shipped config's name, a YAML file or nested mappings, and `overrides` maps dotted keys to values.
    What the user can mend is a ValueError. After a signal the run saves, and raises KeyboardInterrupt for Ctrl-C and
    `Stopped` for any other.
    """
    settings = load_config(config if isinstance(config, str | Mapping) else Path(config), overrides or {})
    try:
        return run(settings)
    except Stopped as stop:
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
