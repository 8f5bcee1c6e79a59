"""All the places that a run's numbers go to. One that fails gets one warning, and the training goes on."""

import functools
import importlib.util
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from bert_engine.config.run import RunConfig
from bert_engine.support.errors import first_line
from bert_engine.training.folder import RunFolder
from bert_engine.training.logging.metrics import MetricsFile
from bert_engine.training.logging.plot import Plot
from bert_engine.training.logging.tensorboard import TensorBoardLog
from bert_engine.training.logging.trackers import Tracker


class Logs:
    """The first process opens the logs at the step that the run goes on from."""

    def __init__(self, config: RunConfig, folder: RunFolder, step: int, warn: Callable[[str], None]) -> None:
        self._warn, self._plot = warn, Plot(folder)
        self._plotting = threading.Lock()  # The thread that writes checkpoints plots too.
        self._metrics_name, self._plot_name = str(folder.metrics), str(folder.plot)
        self._failed: set[str] = set()
        self._file: MetricsFile | None = None
        self._sinks: dict[str, MetricsFile | TensorBoardLog | Tracker] = {}
        with self._guarded(self._metrics_name):
            self._sinks[self._metrics_name] = self._file = MetricsFile(folder.metrics, step)
        if importlib.util.find_spec("tensorboard"):
            with self._guarded(str(folder.tensorboard)):
                self._sinks[str(folder.tensorboard)] = TensorBoardLog(folder.tensorboard, step)
        for name in dict.fromkeys(config.train.report_to):
            with self._guarded(name):
                self._sinks[name] = Tracker(name, config, folder, step > 0, functools.partial(self._fail, name))

    @property
    def validated(self) -> bool:
        """Returns whether the step that the logs were opened at has its validation."""
        return bool(self._file and self._file.validated)

    def write(self, record: Mapping[str, float]) -> None:
        for name, sink in self._sinks.items():
            with self._guarded(name):
                sink.write(record)

    def sync(self) -> None:
        if self._file:
            with self._guarded(self._metrics_name):
                self._file.sync()

    def plot(self) -> None:
        with self._plotting, self._guarded(self._plot_name):
            self._plot.draw()

    def close(self, outcome: str) -> None:
        for name, sink in self._sinks.items():
            with self._guarded(name):
                sink.close(outcome) if isinstance(sink, Tracker) else sink.close()

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(name, error)

    def _fail(self, name: str, error: Exception) -> None:
        if name not in self._failed:
            self._failed.add(name)
            cause = getattr(error, "strerror", None) or first_line(error)
            self._warn(f"Warning: cannot log to {name}: {cause}. The training goes on")
