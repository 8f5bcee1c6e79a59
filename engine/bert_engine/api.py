"""`bert_engine.train` and `bert_engine.load`: a run, and a trained model, from a script or a notebook."""

import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bert_engine.support.errors import UserError

if TYPE_CHECKING:  # Each function imports its own half, so that neither waits for the other's.
    from bert_engine.inference.model import Model
    from bert_engine.training.run import Result


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, float]], object] | None = None,
) -> "Result":
    """Starts a run of any task, or goes on with it, as `bert-engine pretrain` and `finetune` do.

    `config` is a shipped config's name, a YAML file or nested mappings, and `overrides` maps dotted keys to values.
    `callback` gets the step and the metrics of each validation, and ends the run by returning True.
    What the user can mend is a ValueError. After a signal the run saves, and raises KeyboardInterrupt for Ctrl-C and
    `Stopped` for any other.
    """
    from bert_engine.tasks import load_config
    from bert_engine.training.run import run
    from bert_engine.training.signals import Stopped

    settings = load_config(config if isinstance(config, str | Mapping) else Path(config), overrides or {})
    try:
        return run(settings, callback)
    except Stopped as stop:
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise


def load(model: str | os.PathLike[str], keys: Mapping[str, Any] | None = None) -> "Model":
    """Loads a run, a model's folder or a name on the Hugging Face hub, for `predict`, `encode` and `evaluate`.

    `keys` maps dotted keys to values, such as {"engine.device": "cpu"}. What the user can mend is a ValueError.
    """
    from bert_engine.data.tokenizers.preloading import preloading

    if not isinstance(keys, Mapping | None):
        raise UserError(f'the keys must be a mapping, such as {{"engine.device": "cpu"}}; got {keys!r:.60}')
    with preloading(os.fspath(model)):
        from bert_engine.inference.model import Model

    loaded = Model(os.fspath(model), keys or {})
    loaded.predictor  # noqa: B018  # Reads the weights now, so that the first call is as quick as any.
    return loaded
