"""A trained model, loaded once for any number of calls."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn

from bert_engine.config.inference import InferenceConfig, inference_config
from bert_engine.data.files import name_some
from bert_engine.data.inputs import find_to_score
from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.inference import foreign
from bert_engine.inference.finding import FoundModel
from bert_engine.inference.predictor import Predictor
from bert_engine.metrics import Scores
from bert_engine.models.heads import HEADS
from bert_engine.models.huggingface.hf_config import UnsupportedModel
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.runtime.distributed.world import World, choose_device
from bert_engine.runtime.precision import HALF_TYPES, resolved, set_precision
from bert_engine.support.errors import UserError, say
from bert_engine.tasks import task_named, task_schema
from bert_engine.tasks.base import SourceModel, Task, name_parts

_READING_KEYS = ("data.text_column", "data.seq_length")
_OTHER_KEYS = ("task.name", "data.tokenizer", "engine.device", "engine.precision")
# These describe one file, so a run does not hand them on.
_FILE_KEYS = ("data.quoting", "data.header", "data.delimiter", "data.sheet", "data.encoding")


class Model:
    """The weights are read when they are first needed, so that a fault in a file is named without that wait."""

    def __init__(self, name: str, keys: Mapping[str, Any]) -> None:
        self.found = found = FoundModel.find(name)
        task = str(keys.get("task.name") or found.task()).lower()
        kind, config = task_named(task), _config(found, task, keys)
        tokenizer = load_tokenizer(config.data.tokenizer or found.folder, masked_lm=kind.head == "masked_lm")
        self._native: Pretrained | None = None
        try:
            self._native = Pretrained.find(name)
            has, source = self._native.config, SourceModel.of(self._native, kind.head)
            self._hidden, longest, words = has.layer.hidden_size, has.max_length, has.vocab_size
        except UnsupportedModel as reason:
            if kind.head == "masked_lm":
                raise
            say(f"{reason}. It runs through transformers instead, which is slower")
            theirs = foreign.read_config(found.folder, name)
            labels = tuple(str(label) for _, label in sorted(theirs.id2label.items()))
            source = SourceModel(name, found.folder, labels, getattr(theirs, "problem_type", None))
            self._hidden, longest = theirs.hidden_size, getattr(theirs, "max_position_embeddings", 512)
            words = getattr(theirs, "vocab_size", tokenizer.vocab_size)
        if HEADS[kind.head].has_labels and not source.labels:
            raise UserError(f"{name} has no head for the task {task}; fine-tune it first")
        if kind.head == "masked_lm" and tokenizer.vocab_size > words:
            raise UserError(f"the tokenizer has {tokenizer.vocab_size} tokens; {name} has {words}")
        data = config.data
        if "seq_length" not in data.model_fields_set:
            usual = data.seq_length if kind.head == "masked_lm" else tokenizer.model_max_length
            data = data.model_copy(
                update={"seq_length": int(min(kind.default_seq_length(found.folder) or usual, longest))}
            )
        elif data.seq_length > longest:
            raise UserError(f"data.seq_length ({data.seq_length}) must be at most {longest}, as {name} has it")
        self.longest = longest
        self.task: Task[Any] = kind(config.task, data, tokenizer, source, say, config.train.batch_size)
        self.device = choose_device(config.engine.device, None)
        self.precision = resolved(config.engine.precision, self.device)

    def score(self, data: Any) -> Scores:
        source = find_to_score(data, self.task.data)
        if source.passed_over:
            say(f"Not read: {name_some(source.passed_over)}")
        labelled = self.task.read(source.parts)
        scores = self.task.score(labelled, self.outputs(labelled))
        say(f"Scored {len(labelled.token_offsets) - 1:,} examples from {name_parts(source.parts)}")
        return scores

    def outputs(self, data: Any) -> torch.Tensor:
        outputs = self.predictor.outputs(data)
        if not outputs.isfinite().all():
            raise UserError(f"{self.found.name} gives values that are not finite; try engine.precision=fp32")
        return outputs

    @cached_property
    def predictor(self) -> Predictor:
        model = self.task.complete(self._load(), self._hidden).to(self.device).eval().requires_grad_(False)
        set_precision(model, self.precision, self.device)
        for module in list(model.modules())[1:]:  # The model's own are its table of words, which stays in fp32.
            for parameter in getattr(module, "half_precision_parameters", list)():
                parameter.data = parameter.data.to(HALF_TYPES.get(self.precision, torch.float32))
        return Predictor(self.task, model, World(self.device), self._evaluating)

    def _load(self) -> nn.Module:
        if self._native:
            return self._native.load(self.task.head)
        location = self.found.folder if self.found.is_local else self.found.name
        return foreign.Foreign(location, self.task.head, "token_type_ids" in self.task.tokenizer.model_input_names)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            torch.autocast(self.device.type, HALF_TYPES.get(self.precision), self.precision != "fp32"),
        ):
            yield


def _config(found: FoundModel, task: str, keys: Mapping[str, Any]) -> InferenceConfig:
    """With what the model was trained with, where `keys` do not say otherwise."""
    kind = task_named(task)
    handed_on = (*_READING_KEYS, *kind.prediction_keys, *kind.evaluation_keys)
    for key in keys:
        if key not in (known := (*handed_on, *_OTHER_KEYS, *_FILE_KEYS)):
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.9)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise UserError(f"{key} has no effect here; {hint}")
    stored = {key: value for key, value in found.stored_keys(task).items() if key in handed_on}
    if "data.mask_ratio" in keys:
        stored.pop("data.valid_mask_ratio", None)
    return inference_config(task_schema(task), {**stored, **keys, "task.name": task})
