"""A trained model, loaded once for any number of calls from any number of threads."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bert_engine.data.fingerprints import digest
from bert_engine.inference import loading, report
from bert_engine.inference.finding import FoundModel
from bert_engine.inference.inputs import as_table, find_parts, rows_of
from bert_engine.inference.pipeline import Scored, check_finite, in_chunks, or_raise, score_chunks
from bert_engine.inference.predictor import Predictor
from bert_engine.metrics import Scores
from bert_engine.models.huggingface.folders import hub_name_of
from bert_engine.runtime.config import DeviceConfig
from bert_engine.runtime.distributed.world import choose_device
from bert_engine.runtime.precision import resolved
from bert_engine.support.disk import signature, stamp
from bert_engine.support.errors import UserError, say
from bert_engine.tasks.answers import as_dicts, with_kept
from bert_engine.tasks.base import Row, Task, name_parts


class Model:
    """`bert_engine.load` makes one.

    The weights are read when they are first needed, so that a command names a fault in a file without that wait.
    """

    def __init__(self, name: str, keys: Mapping[str, Any], uses: Sequence[str] = ("predict", "evaluate")) -> None:
        self.found, self.given_keys = FoundModel.find(name), keys
        self.config = loading.settle_config(self.found, keys, uses)
        self.architecture = loading.read_architecture(self.found, self.config.task.name)
        self.task = loading.make_task(self.found, self.config, self.architecture, loader(self.config.engine))
        self.task.refuse_idle_keys(keys)
        self.device = choose_device(self.config.engine.device, None)
        self.precision = resolved(self.config.engine.precision, self.device)
        self.lock = threading.RLock()  # for the model, whose graphs have one set of inputs
        self._predictor: Predictor | None = None
        self._name = hub_name_of(name) or os.path.abspath(os.path.expanduser(name))  # in any working folder
        self._stamps: dict[Path, list[int]] = {}  # of its files, when they were read

    def predict(self, inputs: Any) -> Any:
        """Returns a dict for each text, pair of texts or row of a table, as `bert-engine predict` writes them.

        A single string gives a single dict.
        """
        task, rows, kept = rows_of(self.task, inputs, self.config.data.keep_columns, self.given_keys)
        results: list[dict[str, Any]] = []
        for scored in self._scored(task, rows):
            results += as_dicts(with_kept(task.answers(*scored), scored.rows, kept))
        return results[0] if isinstance(inputs, str) else results

    def encode(self, texts: Any, prompt: str | None = None) -> np.ndarray:
        """Returns a float32 array with an embedding for each text, or the one of a single string.

        `prompt` names one of the model's, such as "query" or "document".
        """
        if not hasattr(self.task, "arrays"):
            raise UserError(f"{self.found.name} is a model of the task {self.config.task.name}; call predict")
        task: Any = self.task
        task, rows, _ = rows_of(task if prompt is None else task.with_prompt(prompt), texts, (), self.given_keys)
        pieces = [task.arrays(scored.outputs).numpy() for scored in self._scored(task, rows)]
        vectors = np.concatenate(pieces) if pieces else self.encode([""], prompt)[:0]
        return vectors[0] if isinstance(texts, str) else vectors

    def evaluate(self, data: Any, output: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """Returns the metrics that `bert-engine evaluate` prints, for files, a data set, a table or a list of dicts.

        For a classifier or a tagger, `output` names a folder for the scores of each class and the mistakes.
        """
        if isinstance(data, list | tuple) and not data:
            raise UserError("the list holds no examples to evaluate on")
        data = as_table(data)
        if isinstance(data, list | tuple) and isinstance(data[0], list | tuple):
            raise UserError("rows to evaluate on must name their cells; give dicts, as {'text': ..., 'label': ...}")
        if not isinstance(output, str | os.PathLike | None):
            raise UserError(
                f"the output must be a folder's name, and the labels a column of the data; got {output!r:.60}"
            )
        return self.score(data, None if output is None else Path(output).expanduser()).metrics

    def score(self, data: Any, output: Path | None = None) -> Scores:
        if output and type(self.task).analyse is Task.analyse:
            raise UserError(f"the task {self.config.task.name} has no table of mistakes; leave the output out")
        parts = find_parts(data, self.task)
        if output:
            report.check_folder(output, parts)
        self.task.check_keys(parts, self.given_keys)
        labelled = self.task.read(parts)
        self.task.check_keys_on(labelled, self.given_keys)
        scores = self.task.evaluate(labelled, self.outputs)
        if hasattr(labelled, "token_offsets"):  # A corpus that is read in pieces has told its own size.
            say(f"Scored {len(labelled.token_offsets) - 1:,} examples from {name_parts(parts)}")
        if output and (analysis := self.task.analyse(labelled, scores.outputs)):
            report.write_report(output, analysis)
            say(f"The mistakes are in {output}")
        return scores

    def outputs(self, data: Any) -> Tensor:
        """Returns the task's outputs for what it has read or prepared, on the device."""
        with self.lock:
            return check_finite(self.predictor.outputs(data), self.found.name)

    @property
    def predictor(self) -> Predictor:
        with self.lock:
            if self._predictor is None:
                parts = (self.found, self.architecture, self.task, self.device, self.precision)
                self._predictor = loading.make_predictor(*parts)
                self._stamps = {path.absolute(): stamp(path) for path in self.found.files()}
                _keep_forks_to_one_thread()
            return self._predictor

    def _scored(self, task: Task[Any], rows: Iterable[Row]) -> Iterator[Scored]:
        chunks = ((None, (task, chunk)) for chunk in in_chunks(rows, self.device))
        return or_raise(score_chunks(self.predictor, self.lock, chunks, lambda _, scored: scored))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names the model's files, with their checksums, so another process loads the same model or none."""
        if any(not path.exists() or stamp(path) != then for path, then in self._stamps.items()):
            raise UserError(f"{self._name} has changed since it was loaded, so it cannot be pickled; load it again")
        return _unpickle, (self._name, dict(self.given_keys), _identity(self.found, list(self._stamps)))

    def __repr__(self) -> str:
        return f"<{self.config.task.name} model {self.found.name!r}, in {self.precision} on {self.device}>"


def _identity(found: FoundModel, files: Sequence[Path]) -> str:
    return digest(list(map(signature, files)), dict(found.keys))


def _unpickle(name: str, keys: Mapping[str, Any], identity: str) -> Model:
    model = Model(name, keys)
    if _identity(model.found, model.found.files()) != identity:
        raise UserError(f"{name} holds another model than the one that was pickled; put that back, or load this one")
    model.predictor  # noqa: B018
    return model


@functools.cache
def _keep_forks_to_one_thread() -> None:
    """OpenMP's threads do not survive a fork, so a worker of `multiprocessing` that asked for them would hang."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def loader(engine: DeviceConfig) -> Callable[[str, Mapping[str, Any]], Model]:
    """Returns a `Task.load`, whose models run on the device and in the precision of `engine`."""
    return lambda name, keys: Model(
        name, {"engine.device": engine.device, "engine.precision": engine.precision, **keys}
    )
