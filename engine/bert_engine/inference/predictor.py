"""A trained model on its device, outside any run: packed, in large batches, with nothing kept for backward."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.config.run import RunConfig
from bert_engine.data.examples.examples import Examples
from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.inference import foreign
from bert_engine.inference.finding import Opened
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.runtime.distributed.world import join_world
from bert_engine.runtime.precision import HALF_TYPES, resolved, set_precision
from bert_engine.support.errors import UserError, printable
from bert_engine.tasks import task_named
from bert_engine.tasks.base import Problem, Start
from bert_engine.training.datasets.examples import FineTuning

# A GPU needs so many to hide the host's time. On the CPU, more would only leave the cache.
_BATCH_TOKENS = {"cuda": 32768, "cpu": 2048}


def say(line: str) -> None:
    """Beside the results, which have the standard output to themselves."""
    print(printable(line), file=sys.stderr, flush=True)


class Inference:
    """The weights are read when they are first needed, so that a fault in a file is named without that wait."""

    def __init__(self, opened: Opened, config: RunConfig) -> None:
        task = task_named(config.task.name)
        assert issubclass(task, FineTuning)
        kind, self._opened, self._source = task.problem_class, opened, opened.native()
        self._tokenizer = load_tokenizer(config.data.tokenizer or opened.folder, masked_lm=False)
        if isinstance(self._source, Pretrained):
            has = self._source.config
            start = task.start_from(self._source)
            self._hidden, most = has.layer.hidden_size, has.max_length
        else:
            say(f"{self._source}. It runs through transformers instead, which is slower")
            theirs = foreign.read_config(opened.folder, opened.name)
            labels = tuple(str(name) for _, name in sorted(theirs.id2label.items()))
            start = Start(opened.name, opened.folder, labels, getattr(theirs, "problem_type", None))
            self._hidden, most = theirs.hidden_size, getattr(theirs, "max_position_embeddings", 512)
        if kind.head != "none" and not start.labels:
            raise UserError(f"{opened.name} has no head for the task {config.task.name}; fine-tune it first")
        if "seq_length" not in config.data.model_fields_set:
            usual = kind.default_seq_length(opened.folder) or self._tokenizer.transformers.model_max_length
            config = config.updated({"data.seq_length": int(min(usual, most))})
        elif config.data.seq_length > most:
            raise UserError(
                f"data.seq_length ({config.data.seq_length}) must be at most {most}, as {opened.name} has it"
            )
        self.problem: Problem[Any] = kind(config, self._tokenizer, start, say)
        self._device = join_world(config.engine.device).device
        self._precision = resolved(config.engine.precision, self._device)
        self._dtype = HALF_TYPES.get(self._precision, torch.float32)
        self._model: nn.Module | None = None

    @property
    def model(self) -> nn.Module:
        if self._model is None:
            self._model = self.problem.complete(self._load(), self._hidden).to(self._device).eval()
            self._model.requires_grad_(False)
            set_precision(self._model, self._precision, self._device)
            for module in self._model.modules():
                for parameter in getattr(module, "half_precision_parameters", list)():
                    parameter.data = parameter.data.to(self._dtype)
        return self._model

    def _load(self) -> nn.Module:
        if isinstance(self._source, Pretrained):
            return self._source.load(self.problem.head)
        opened, names = self._opened, self._tokenizer.transformers.model_input_names
        location = opened.folder if opened.is_local else opened.name
        return foreign.Foreign(location, self.problem.head, "token_type_ids" in names)

    def outputs(self, examples: Examples) -> Tensor:
        """On the device."""
        problem, model, half = self.problem, self.model, self._dtype != torch.float32
        with torch.no_grad(), torch.autocast(self._device.type, self._dtype if half else None, enabled=half):
            batches = (problem.pack_for_outputs(part).to(self._device) for part in self._parts(examples))
            outputs = torch.cat([problem.outputs(model, batch) for batch in batches])
        if not outputs.isfinite().all():
            raise UserError(f"{self._opened.name} gives values that are not finite; try engine.precision=fp32")
        return outputs

    def _parts(self, examples: Examples) -> Iterator[Examples]:
        numbers = examples["ids"].offsets[:-1] // _BATCH_TOKENS[self._device.type]
        return map(examples.take, np.split(np.arange(examples.count), np.flatnonzero(np.diff(numbers)) + 1))
