"""Weights & Biases and MLflow, through their own clients and set up by their own environment variables.

Neither can take a point back. So where a run drops steps and takes them otherwise, it begins a new record, which first
gets all that metrics.jsonl has kept.
"""

import importlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bert_engine.config.run import RunConfig
from bert_engine.support.atomic import replacing, writing
from bert_engine.training.folder import RunFolder
from bert_engine.training.logging.metrics import read_records

_PROJECT = "bert-engine"
_SECONDS_TO_CLOSE = 60
_MOST_QUEUED = 100_000
_OUTDATED = ".outdated"


class _Wandb:
    ignores_repeats = False

    def __init__(self, wandb: Any, config: RunConfig, record: str | None) -> None:
        self._wandb, self._is_alone = wandb, wandb.run is None
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", config.output.resolve().name),
            dir=os.environ.get("WANDB_DIR", str(config.output)),
            id=record,
            resume="allow" if record else None,
            reinit="create_new",  # The caller may have a run of their own.
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(config.flat(), allow_val_change=True)
        self.record: str = self._run.id

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def take_place_of(self, record: str) -> None:
        self._run.notes = f"Takes the place of {record}, whose last steps were dropped"

    def close(self, outcome: str) -> None:
        self._run.finish(exit_code=int(outcome == "FAILED"))
        if self._is_alone:
            self._wandb.teardown()  # or its service and its threads would outlive the run


class _Mlflow:
    ignores_repeats = True

    def __init__(self, mlflow: Any, config: RunConfig, record: str | None) -> None:
        self._entities, self._client = mlflow.entities, mlflow.MlflowClient()
        self.record = record or self._create(config)
        self._client.update_run(self.record, status="RUNNING")
        # MLflow would keep both values of a step that the run takes again.
        self._logged = {
            name: {point.step for point in self._client.get_metric_history(self.record, name)}
            for name in self._client.get_run(self.record).data.metrics
        }

    def _create(self, config: RunConfig) -> str:
        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        record = client.create_run(experiment, run_name=config.output.resolve().name).info.run_id
        client.log_batch(record, params=[self._entities.Param(key, str(value)) for key, value in config.flat().items()])
        return record

    def log(self, step: int, values: Mapping[str, float]) -> None:
        now, fresh = int(time.time() * 1000), [name for name in values if step not in self._logged.get(name, ())]
        if points := [self._entities.Metric(name, values[name], now, step) for name in fresh]:
            self._client.log_batch(self.record, points)

    def take_place_of(self, record: str) -> None:
        """MLflow lists the other as deleted, and can restore it."""
        self._client.set_tag(self.record, "replaces", record)
        self._client.delete_run(record)

    def close(self, outcome: str) -> None:
        self._client.set_terminated(self.record, outcome)


_CLIENTS: dict[str, Callable[..., _Wandb | _Mlflow]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def outdate_records(folder: RunFolder) -> None:
    """Has each tracker begin a new record when it is next opened."""
    with writing(folder.path):
        for file in filter(Path.exists, (folder.path / f".{name}-run" for name in _CLIENTS)):
            file.replace(file.with_suffix(_OUTDATED))


class Tracker:
    """Talks to one client on a thread, so that a slow server holds up no step. `fail` hears what goes wrong there."""

    def __init__(
        self, name: str, config: RunConfig, folder: RunFolder, resumes: bool, fail: Callable[[Exception], None]
    ) -> None:
        try:
            self._module = importlib.import_module(name)
        except ImportError as error:
            raise ImportError(f"{error}; run: pip install {name}") from None
        self._name, self._config, self._folder, self._resumes, self._fail = name, config, folder, resumes, fail
        self._kept_bytes = folder.metrics.stat().st_size if resumes and folder.metrics.is_file() else 0
        self._records: queue.SimpleQueue[Mapping[str, float] | str] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def write(self, record: Mapping[str, float]) -> None:
        if self._records.qsize() < _MOST_QUEUED:
            self._records.put(record)

    def close(self, outcome: str) -> None:
        """`outcome` is FINISHED, KILLED or FAILED."""
        self._records.put(outcome)
        self._thread.join(_SECONDS_TO_CLOSE)
        if self._thread.is_alive():
            raise TimeoutError(f"it has not taken all of the numbers {_SECONDS_TO_CLOSE} s after the run's end")

    def _serve(self) -> None:
        try:
            client = self._open()
            while not isinstance(record := self._records.get(), str):
                self._log(client, record)
            client.close(record)
        except Exception as error:  # A client raises its own errors, and those of its database or HTTP library.
            self._fail(error)

    def _log(self, client: _Wandb | _Mlflow, record: Mapping[str, float | None]) -> None:
        values = {name: value for name, value in record.items() if value is not None and math.isfinite(value)}
        try:
            client.log(int(values.pop("step")), values)
        except Exception as error:  # The server may be back for the next.
            self._fail(error)

    def _open(self) -> _Wandb | _Mlflow:
        file = self._folder.path / f".{self._name}-run"
        known = file.read_text() if self._resumes and file.is_file() else None
        client = _CLIENTS[self._name](self._module, self._config, known)
        with replacing(file) as draft:
            draft.write_text(client.record)
        if self._kept_bytes and (client.ignores_repeats or not known):
            for record in read_records(self._folder.metrics, self._kept_bytes):
                self._log(client, record)
        if (outdated := file.with_suffix(_OUTDATED)).is_file():
            with suppress(Exception):  # Someone may have deleted it.
                client.take_place_of(outdated.read_text())
            outdated.unlink()
        return client
